{{- range $pool, $worker := .Values.workers }}
{{- $name := printf "%s-%s" (include "perdure.name" $) $pool | trunc 63 | trimSuffix "-" }}
{{- $labels := printf "%s\napp.kubernetes.io/component: worker\nperdure/pool: %q" (include "perdure.labels" $) $pool }}
{{- $drain := dig "drainSeconds" $.Values.drainSeconds $worker }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
data: {{ toJson (default dict $worker.files) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ dig "replicas" 1 $worker }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/files: {{ toJson $worker.files | sha256sum | quote }}
    spec:
      {{- include "perdure.pod" $ | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $drain 10 }}
      containers:
        - name: worker
          image: {{ $worker.image | default (printf "%s:%s" $.Values.image.repository ($.Values.image.tag | default $.Chart.AppVersion)) | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args: {{ concat (list "worker") $worker.tools (list "--pool" $pool "--concurrency" (toJson (dig "concurrency" 10 $worker)) "--drain-s" (toJson $drain)) | toJson }}
          workingDir: /etc/perdure
          # Its own Secret, never the daemon's: that one has the database and the admin token.
          envFrom:
            - secretRef:
                name: {{ $worker.secretName | quote }}
          env:
            - name: PERDURE_SERVER
              value: {{ include "perdure.name" $ }}:7437
            - name: PERDURE_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ $worker.secretName | quote }}
                  key: PERDURE_TOKEN
            {{- if $.Values.tlsSecretName }}
            - name: PERDURE_TLS
              value: "1"
            {{- end }}
            {{- if $worker.caSecretName }}
            - name: PERDURE_TLS_CA
              value: /run/perdure-ca/ca.crt
            {{- end }}
            {{- range $key, $value := $worker.env }}
            - name: {{ $key | quote }}
              value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
            {{- end }}
          resources: {{ toJson (default dict $worker.resources) }}
          securityContext: {{- include "perdure.confinement" $ | nindent 12 }}
          volumeMounts:
            - { name: files, mountPath: /etc/perdure, readOnly: true }
            - { name: tmp, mountPath: /tmp }
            {{- if $worker.caSecretName }}
            - { name: ca, mountPath: /run/perdure-ca, readOnly: true }
            {{- end }}
      volumes:
        - name: files
          configMap:
            name: {{ $name }}
        - { name: tmp, emptyDir: {} }
        {{- with $worker.caSecretName }}
        - name: ca
          secret:
            secretName: {{ . | quote }}
            items: [{ key: ca.crt, path: ca.crt }]
        {{- end }}
{{- end }}
