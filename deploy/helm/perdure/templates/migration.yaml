{{- if .Values.migrationJob }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "perdure.name" . }}-migrate
  labels: {{- include "perdure.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  template:
    metadata:
      labels:
        {{- include "perdure.labels" . | nindent 8 }}
        app.kubernetes.io/component: migration
    spec:
      {{- include "perdure.pod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: migrate
          {{- include "perdure.container" . | nindent 10 }}
          args: [migrate]
          env: {{- include "perdure.env" . | trim | nindent 12 }}
          resources: {{ toJson .Values.resources }}
          securityContext: {{- include "perdure.confinement" . | nindent 12 }}
{{- end }}
