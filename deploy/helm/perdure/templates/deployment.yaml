apiVersion: apps/v1
kind: Deployment
metadata: {{- include "perdure.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels: {{- include "perdure.daemonLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "perdure.daemonLabels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include (print .Template.BasePath "/config.yaml") . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "perdure.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 10 }}
      {{- if .Values.sandbox }}
      hostUsers: false
      {{- end }}
      affinity: {{ toJson .Values.affinity }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "perdure.daemonLabels" . | nindent 14 }}
      containers:
        - name: perdure
          {{- include "perdure.container" . | nindent 10 }}
          args: [serve, --config, /etc/perdure/perdure.toml]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: PERDURE_ADVERTISE
              value: $(POD_IP):7437
            {{- include "perdure.env" . | trim | nindent 12 }}
          ports:
            - { name: grpc, containerPort: 7437 }
            - { name: web, containerPort: 7438 }
            - { name: metrics, containerPort: 9464 }
          startupProbe:
            {{- include "perdure.probe" (list .Values "liveness") | nindent 12 }}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            {{- include "perdure.probe" (list .Values "") | nindent 12 }}
            periodSeconds: 2
          # Not readiness: restarting does not mend a database that is down.
          livenessProbe:
            {{- include "perdure.probe" (list .Values "liveness") | nindent 12 }}
            periodSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          securityContext:
            {{- include "perdure.confinement" . | nindent 12 }}
            {{- if .Values.sandbox }}
            procMount: Unmasked
            seccompProfile:
              type: Unconfined
            appArmorProfile:
              type: Unconfined
            {{- end }}
          volumeMounts:
            - { name: config, mountPath: /etc/perdure, readOnly: true }
            - { name: data, mountPath: /var/lib/perdure }
            - { name: workspaces, mountPath: /var/lib/perdure/workspaces }
            - { name: cache, mountPath: /var/cache/perdure }
            - { name: tmp, mountPath: /tmp }
            {{- if .Values.tlsSecretName }}
            - { name: tls, mountPath: /run/perdure-tls, readOnly: true }
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "perdure.name" . }}
        # It outlives a container, so a daemon that crashes takes its sessions back at once.
        - { name: data, emptyDir: {} }
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        - name: workspaces
          {{- if or .Values.workspaces.existingClaim .Values.workspaces.size }}
          persistentVolumeClaim:
            claimName: {{ .Values.workspaces.existingClaim | default (include "perdure.name" .) | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- with .Values.tlsSecretName }}
        - name: tls
          secret:
            secretName: {{ . | quote }}
        {{- end }}
