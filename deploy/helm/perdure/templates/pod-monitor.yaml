{{- if .Values.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "perdure.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "perdure.daemonLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
{{- end }}
