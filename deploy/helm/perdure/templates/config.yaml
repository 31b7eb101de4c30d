apiVersion: v1
kind: ConfigMap
metadata: {{- include "perdure.metadata" . | nindent 2 }}
data: {{- merge (dict "perdure.toml" (include "perdure.config" .)) .Values.files | toYaml | nindent 2 }}
