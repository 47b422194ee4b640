apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-test
  labels: {{- include "shardline.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
  containers:
    - name: ask
      image: {{ include "shardline.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      env:
        - {name: URL, value: "http://{{ .Release.Name }}:8000"}
        {{- if .Values.apiKey.secretName }}
        - name: API_KEY
          valueFrom: {{ include "shardline.secretRef" .Values.apiKey }}
        {{- end }}
      command:
        - python
        - -c
        - |
          import json, os, urllib.request

          def ask(path, body=None):
              key = os.environ.get("API_KEY", "").strip()
              headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
              request = urllib.request.Request(os.environ["URL"] + path, body and json.dumps(body).encode(), headers)
              return json.load(urllib.request.urlopen(request, timeout=240))

          for model in ask("/v1/models")["data"]:
              print(model["id"], end=": ", flush=True)
              print(ask("/v1/completions", {"model": model["id"], "prompt": [1], "max_tokens": 1})["usage"])
