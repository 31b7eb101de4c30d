{{- define "perdure.name" -}}
{{ contains "perdure" .Release.Name | ternary .Release.Name (printf "%s-perdure" .Release.Name) | trunc 52 | trimSuffix "-" }}
{{- end }}

{{- define "perdure.labels" -}}
app.kubernetes.io/name: perdure
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "perdure.daemonLabels" -}}
{{ include "perdure.labels" . }}
app.kubernetes.io/component: daemon
{{- end }}

{{- define "perdure.metadata" -}}
name: {{ include "perdure.name" . }}
labels: {{- include "perdure.labels" . | nindent 2 }}
{{- end }}

{{- define "perdure.pod" -}}
enableServiceLinks: false
automountServiceAccountToken: false
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ . | quote }}
{{- end }}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
{{- end }}

{{- define "perdure.container" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
envFrom:
  - secretRef:
      name: {{ .Values.secretName | quote }}
{{- end }}

{{- define "perdure.confinement" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end }}

{{/* The first two are named so that a pod does not start without them: it would make a database and a token of its own. */}}
{{- define "perdure.env" -}}
{{- range list "PERDURE_DATABASE_URL" "PERDURE_TOKEN" }}
- name: {{ . }}
  valueFrom:
    secretKeyRef:
      name: {{ $.Values.secretName | quote }}
      key: {{ . }}
{{- end }}
{{- range $name, $value := .Values.env }}
- name: {{ $name | quote }}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
{{- end }}
{{- end }}

{{/* Takes the values and a health service. The kubelet's gRPC probe cannot speak TLS. */}}
{{- define "perdure.probe" -}}
{{- if (first .).tlsSecretName -}}
tcpSocket:
  port: 7437
{{- else -}}
grpc:
  port: 7437
  service: {{ last . | quote }}
{{- end }}
timeoutSeconds: 5
{{- end }}

{{- define "perdure.config" -}}
{{- if not (or .Values.tlsSecretName .Values.insecure) }}
{{- fail "Set tlsSecretName, or insecure=true if a mesh or proxy encrypts the traffic. Tokens would travel in clear." }}
{{- end -}}
[server]
listen = "0.0.0.0:7437"
web = "0.0.0.0:7438"
metrics = "0.0.0.0:9464"
drain_s = {{ toJson .Values.drainSeconds }}
insecure = {{ .Values.insecure }}
{{- if .Values.tlsSecretName }}
tls_cert = "/run/perdure-tls/tls.crt"
tls_key = "/run/perdure-tls/tls.key"
{{- end }}
{{- range $key, $value := .Values.server }}
{{- if kindIs "map" $value }}
{{- range $source, $name := $value }}
{{ $key }}.{{ $source }} = {{ toJson $name }}
{{- end }}
{{- else }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end }}

{{ .Values.config }}
{{- end }}
