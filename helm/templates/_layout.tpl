{{/*
The topology as it is deployed, and the worker groups that hold it, as JSON: {"topology", "groups", "scales"}.
Each pool gets the label of its group, so that a narrow stage never takes the pod that was sized for a wide one.
*/}}
{{- define "shardline.layout" -}}
{{- $topology := fromYaml .Values.topology -}}
{{- if $topology.Error }}{{ fail (printf "topology is not a YAML mapping: %s" $topology.Error) }}{{ end -}}
{{- if not $topology.models }}{{ fail "topology has no models. Give a file with --set-file topology=FILE." }}{{ end -}}
{{- if not (hasKey $topology "gateways") }}{{ $_ := set $topology "gateways" 2 }}{{ end -}}
{{- $groups := list -}}
{{- $split := list -}}
{{- $served := list -}}
{{- $scales := false -}}
{{- range $model := $topology.models -}}
  {{- $_ := set $model "name" (required "Every model in topology needs a name." $model.name | toString) -}}
  {{- range prepend ($model.adapters | default list) $model -}}
    {{- if has (toString .name) $served }}{{ fail (printf "Two models are named '%v'. Rename one." .name) }}{{ end -}}
    {{- $served = append $served (toString .name) -}}
  {{- end -}}
  {{- if eq ($model.device | default "auto") "auto" }}{{ $_ := set $model "device" $.Values.device }}{{ end -}}
  {{- $roles := list "workers" -}}
  {{- if or (hasKey $model "prefill") (hasKey $model "decode") -}}
    {{- $roles = list "prefill" "decode" -}}
    {{- $split = append $split $model.name -}}
  {{- end -}}
  {{- $onePod := has $model.name $.Values.ranks.onePod -}}
  {{- if and (eq (dig "transfer" "transport" "" $model) "ipc") (not $onePod) -}}
    {{- fail (printf "%s uses ipc, which cannot cross pods. Add it to ranks.onePod." $model.name) -}}
  {{- end -}}
  {{- /* Group names go into pod names and labels, which are short and lower case. */ -}}
  {{- $stem := regexReplaceAll "[^a-z0-9]" (lower $model.name) "" | trunc -8 -}}
  {{- $stem = printf "m%s-%s" (sha256sum $model.name | trunc 4) ($stem | default "x") -}}
  {{- $shared := dict "name" $stem "pods" 1 "maxPods" 1 "ranks" 0 "gpus" 0 "labels" dict -}}
  {{- range $role := $roles -}}
    {{- $pool := get $model $role | default dict -}}
    {{- $tp := $pool.tp | default 1 | int -}}
    {{- $size := $pool.replicas | default 1 -}}
    {{- if not (kindIs "map" $size) }}{{ $size = dict "min" $size "max" $size }}{{ end -}}
    {{- $stages := mul (required (printf "%s: replicas needs a max." $model.name) $size.max) ($pool.pp | default 1) -}}
    {{- $fewest := mul ($size.min | default 1) ($pool.pp | default 1) -}}
    {{- $ranksPerGpu := divf 1 ($pool.gpus_per_rank | default 1) | addf 0.000001 | floor -}}
    {{- $gpus := eq $model.device "cuda" | ternary (divf $tp $ranksPerGpu | ceil | int) 0 -}}
    {{- $name := $onePod | ternary $stem (printf "%s-%s" $stem $role) -}}
    {{- $labels := merge (dict (printf "shardline/%s" $name) "yes") ($pool.node_labels | default dict) -}}
    {{- $_ := set $model $role (set $pool "node_labels" $labels) -}}
    {{- if $onePod -}}
      {{- $_ := set $shared "ranks" (add $shared.ranks (mul $stages $tp)) -}}
      {{- $_ := set $shared "gpus" (add $shared.gpus (mul $stages $gpus)) -}}
      {{- $_ := merge $shared.labels $labels -}}
    {{- else -}}
      {{- $group := dict "name" $name "pods" $fewest "maxPods" $stages "ranks" $tp "gpus" $gpus "labels" $labels -}}
      {{- $groups = append $groups $group -}}
      {{- $scales = or $scales (gt $stages $fewest) -}}
    {{- end -}}
  {{- end -}}
  {{- if $onePod }}{{ $groups = append $groups $shared }}{{ end -}}
{{- end -}}
{{- range .Values.ranks.onePod -}}
  {{- if not (has . $split) }}{{ fail (printf "ranks.onePod: no model with prefill and decode is named %s." .) }}{{ end -}}
{{- end -}}
{{- toJson (dict "topology" $topology "groups" $groups "scales" $scales) -}}
{{- end -}}
