{{- if .Values.dashboard.enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{- merge (include "shardline.labels" . | fromYaml) .Values.dashboard.labels | toYaml | nindent 4 }}
data:
  shardline.json: {{ .Files.Get "dashboards/shardline.json" | quote }}
{{- end }}
