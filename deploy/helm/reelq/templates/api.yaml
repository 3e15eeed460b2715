{{- $labels := include "reelq.labels" (list . "api") -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "reelq.name" . }}-api
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ .Values.api.replicas }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{ toJson .Values.api.podAnnotations }}
    spec:
      {{- include "reelq.pod" . | nindent 6 }}
      {{- include "reelq.placement" .Values.api | nindent 6 }}
      volumes: {{ toJson .Values.api.volumes }}
      containers:
        - name: api
          args: [api, --host, 0.0.0.0, --port, "8000"]
          {{- include "reelq.container" (list . .Values.apiImage dict) | nindent 10 }}
            - name: REELQ_ADMIN_KEY
              valueFrom:
                secretKeyRef: {{ toJson .Values.adminKey }}
          ports:
            - { name: http, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /health/ready, port: http }
            # The route gives the database and the store 8 s.
            timeoutSeconds: 10
          lifecycle:
            # The Service goes on sending requests for a moment after a pod is told to stop.
            preStop:
              exec: { command: [sleep, "5"] }
          resources: {{ toJson .Values.api.resources }}
          volumeMounts: {{ toJson .Values.api.volumeMounts }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "reelq.name" . }}
  labels: {{- $labels | nindent 4 }}
spec:
  type: {{ .Values.api.serviceType }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - { name: http, port: 8000, targetPort: http }
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "reelq.name" . }}
  labels: {{ merge (fromYaml $labels) .Values.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      authorization:
        credentials: {{ toJson .Values.monitorKey }}
{{- end }}
