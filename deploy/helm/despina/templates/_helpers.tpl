{{- define "despina.name" -}}
{{- ternary .Release.Name (printf "%s-despina" .Release.Name) (contains "despina" .Release.Name) | trunc 55 | trimSuffix "-" -}}
{{- end }}

{{- define "despina.selector" -}}
app.kubernetes.io/name: despina
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The metadata of every object, ending inside its labels. */}}
{{- define "despina.metadata" -}}
name: {{ include "despina.name" . | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "despina.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "despina.args" -}}
{{- if eq (empty .Values.repository.url) (empty .Values.repository.volume) }}
{{- fail "set exactly one of repository.url and repository.volume" }}
{{- end }}
{{- if and .Values.tls.mutual (not .Values.tls.secretName) }}
{{- fail "tls.mutual needs tls.secretName" }}
{{- end -}}
- despina
- serve
- {{ printf "--model-repository=%s" (.Values.repository.url | default "/models") | quote }}
- --exit-delay-secs={{ int .Values.shutdown.delaySeconds }}
- --exit-timeout-secs={{ int .Values.shutdown.timeoutSeconds }}
- --grpc-max-connection-age={{ mul .Values.grpc.maxConnectionAgeSeconds 1000 }}
{{- if .Values.apiKeys.secretName }}
- --api-key-file=/etc/despina/api-keys/keys
{{- if .Values.apiKeys.anonymousMetrics }}
- --allow-anonymous-metrics=true
{{- end }}
{{- end }}
{{- if .Values.tls.secretName }}
{{- range list "http" "grpc" }}
- --{{ . }}-use-ssl=true
- --{{ . }}-server-cert=/etc/despina/tls/tls.crt
- --{{ . }}-server-key=/etc/despina/tls/tls.key
{{- if $.Values.tls.mutual }}
- --{{ . }}-use-ssl-mutual=true
- --{{ . }}-root-cert=/etc/despina/tls/ca.crt
{{- end }}
{{- end }}
{{- end }}
{{- range .Values.args }}
- {{ quote . }}
{{- end }}
{{- end }}
