{{- define "reelq.name" -}}
{{- if contains "reelq" .Release.Name }}{{ .Release.Name }}{{ else }}{{ .Release.Name }}-reelq{{ end }}
{{- end }}

{{/* This takes the root context and a component's name, as a list. */}}
{{- define "reelq.labels" -}}
app.kubernetes.io/name: reelq
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Helm would ignore a misspelt value. This takes the given values and the known names. */}}
{{- define "reelq.refuseUnknown" -}}
{{- range keys (first .) }}
{{- if not (has . (last $)) }}
{{- fail (printf "%s is not a value of this chart; use one of %s" . (last $ | join ", ")) }}
{{- end }}
{{- end }}
{{- end }}

{{/* The fields that every pod has. */}}
{{- define "reelq.pod" -}}
serviceAccountName: {{ quote .Values.serviceAccountName }}
enableServiceLinks: false
automountServiceAccountToken: false
# The pause container is then process 1, and it reaps orphaned ranks.
shareProcessNamespace: true
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext: {{ toJson .Values.podSecurityContext }}
{{- end }}

{{/* Where and how a pod runs. This takes the values of the API or of a pool. */}}
{{- define "reelq.placement" -}}
nodeSelector: {{ toJson .nodeSelector }}
tolerations: {{ toJson .tolerations }}
affinity: {{ toJson .affinity }}
priorityClassName: {{ quote .priorityClassName }}
{{- with .runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
{{- end }}

{{/* The fields that every container has. This takes the root context, an image if it is not
the usual one, and more variables. */}}
{{- define "reelq.container" -}}
{{- $values := (first .).Values -}}
{{- $_ := required "Set env.REELQ_STORAGE_URL, such as s3://bucket/reelq" $values.env.REELQ_STORAGE_URL -}}
image: {{ index . 1 | default (required "Set image to your build of reelq's Dockerfile" $values.image) | quote }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: { drop: [ALL] }
envFrom:
  - secretRef: { name: {{ quote $values.secret }} }
env:
  # Naming it keeps a pod from starting without it, on a queue of its own.
  - name: REELQ_DATABASE_URL
    valueFrom:
      secretKeyRef: { name: {{ quote $values.secret }}, key: REELQ_DATABASE_URL }
  {{- range $name, $value := mergeOverwrite (deepCopy $values.env) (last .) }}
  - name: {{ quote $name }}
    value: {{ include "reelq.text" $value }}
  {{- end }}
{{- end }}

{{/* A value as a quoted string. `quote` alone would turn 1000000 into 1e+06. */}}
{{- define "reelq.text" -}}
{{- if kindIs "string" . }}{{ quote . }}{{ else }}{{ toJson . | quote }}{{ end }}
{{- end }}
