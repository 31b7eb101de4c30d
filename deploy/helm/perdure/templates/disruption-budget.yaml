{{- with .Values.disruptionBudget }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "perdure.metadata" $ | nindent 2 }}
spec:
  {{- toYaml . | nindent 2 }}
  # While the database is down no pod is ready, and that must not stop a node from being drained.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "perdure.daemonLabels" $ | nindent 6 }}
{{- end }}
