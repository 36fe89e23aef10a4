{{- $job := printf "%s/%s" .Release.Namespace (include "despina.name" .) }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- merge (include "despina.metadata" . | fromYaml) (dict "labels" .Values.serviceMonitor.labels) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "despina.selector" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if and .Values.apiKeys.secretName (not .Values.apiKeys.anonymousMetrics) }}
      authorization:
        type: Bearer
        credentials:
          name: {{ quote .Values.apiKeys.secretName }}
          key: {{ required "with apiKeys, Prometheus needs a key: set apiKeys.metricsEntry to the entry of the secret that holds one, or set apiKeys.anonymousMetrics" .Values.apiKeys.metricsEntry | quote }}
      {{- end }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ quote $job }}}
{{- end }}
{{- if .Values.alerts.enabled }}
{{- if not .Values.serviceMonitor.enabled }}
{{- fail "alerts.enabled needs serviceMonitor.enabled; to scrape another way, load monitoring/alerts.yaml yourself" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- merge (include "despina.metadata" . | fromYaml) (dict "labels" .Values.alerts.labels) | toYaml | nindent 2 }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | replace `job=~"despina.*"` (printf `job="%s"` $job) | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- merge (include "despina.metadata" . | fromYaml) (dict "labels" .Values.dashboard.labels) | toYaml | nindent 2 }}
data:
  despina.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
