apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "reelq.name" . }}-migrate
  labels: {{- include "reelq.labels" (list . "migrate") | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {{- include "reelq.labels" (list . "migrate") | nindent 8 }}
      annotations: {{ toJson .Values.api.podAnnotations }}
    spec:
      {{- include "reelq.pod" . | nindent 6 }}
      {{- include "reelq.placement" .Values.api | nindent 6 }}
      volumes: {{ toJson .Values.api.volumes }}
      restartPolicy: Never
      containers:
        - name: migrate
          args: [migrate]
          {{- include "reelq.container" (list . .Values.apiImage dict) | nindent 10 }}
          resources: {{ toJson .Values.api.resources }}
          volumeMounts: {{ toJson .Values.api.volumeMounts }}
