{{- if .Values.podMonitor.enabled -}}
# Every gateway reports the sums of the whole cluster. Across pods, take max() and not sum().
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- merge (include "shardline.labels" . | fromYaml) .Values.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
      app.kubernetes.io/component: gateway
  podMetricsEndpoints:
    - {port: serve, path: /metrics, interval: {{ .Values.podMonitor.interval }}}
{{- end }}
