apiVersion: v1
kind: Service
metadata: {{- include "perdure.metadata" . | nindent 2 }}
spec:
  selector: {{- include "perdure.daemonLabels" . | nindent 4 }}
  ports:
    - name: grpc
      port: 7437
      targetPort: grpc
      appProtocol: {{ .Values.tlsSecretName | empty | ternary "grpc" "tls" }}
    - name: web
      port: 7438
      targetPort: web
      appProtocol: {{ .Values.tlsSecretName | empty | ternary "http" "https" }}
