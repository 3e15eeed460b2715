{{- range .Values.pools }}
{{- $pool := mergeOverwrite (deepCopy $.Values.worker) . }}
{{- include "reelq.refuseUnknown" (list $pool (splitList " " "name model pods gpus args graceSeconds sharedMemory cache env resources nodeSelector tolerations affinity podAnnotations priorityClassName runtimeClassName volumes volumeMounts keda")) }}
{{- include "reelq.refuseUnknown" (list $pool.keda (splitList " " "enabled minPods maxPods jobsPerPod cooldownSeconds")) }}
{{- $poolName := required "Give each pool a name" .name | toString }}
{{- $name := printf "%s-worker-%s" (include "reelq.name" $) (regexReplaceAll "[._]" (lower $poolName) "-") }}
{{- $labels := printf "%s\nreelq/pool: %q" (include "reelq.labels" (list $ "worker")) $poolName }}
{{- $env := merge (dict "REELQ_GRACE_SECONDS" $pool.graceSeconds) $pool.env }}
{{- $gpus := ternary (dict "limits" (dict "nvidia.com/gpu" $pool.gpus)) dict (gt (int $pool.gpus) 0) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not $pool.keda.enabled }}
  replicas: {{ $pool.pods }}
  {{- end }}
  # A new pod usually needs the GPUs of the one that it replaces.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 25% }
  # A pod is ready only once it has downloaded and loaded its model.
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{ toJson $pool.podAnnotations }}
    spec:
      {{- include "reelq.pod" $ | nindent 6 }}
      {{- include "reelq.placement" $pool | nindent 6 }}
      # The worker hands its jobs back in the last 15 s.
      terminationGracePeriodSeconds: {{ add $pool.graceSeconds 15 }}
      containers:
        - name: worker
          args:
            - worker
            - {{ required "Give each pool a model" $pool.model | quote }}
            - --pool={{ $poolName }}
            - --name=$(POD_NAME)
            - --health-port=8001
            {{- range $pool.args }}
            - {{ include "reelq.text" . }}
            {{- end }}
          {{- include "reelq.container" (list $ "" $env) | nindent 10 }}
            - name: POD_NAME
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
          ports:
            - { name: health, containerPort: 8001 }
          startupProbe:
            httpGet: { path: /health/live, port: health }
            periodSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: { path: /health/live, port: health }
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /health/ready, port: health }
            timeoutSeconds: 10
          resources: {{ merge $gpus $pool.resources | toJson }}
          volumeMounts:
            - { name: shared-memory, mountPath: /dev/shm }
            - { name: cache, mountPath: /home/reelq/.cache }
            {{- range $pool.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: {{ $pool.sharedMemory }} }
        - name: cache
          {{- /* Two volumes cannot be merged, so the pool's own replaces the default. */}}
          {{- .cache | default $.Values.worker.cache | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        {{- range $pool.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- if $pool.keda.enabled }}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  secretTargetRef:
    - {{ merge (dict "parameter" "token") $.Values.monitorKey | toJson }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  scaleTargetRef: { name: {{ $name }} }
  {{- /* Only a running pod rebinds a pool, and an idle pool would start none. */}}
  minReplicaCount: {{ max $pool.keda.minPods (ternary 1 0 (has "--rebind" $pool.args)) }}
  maxReplicaCount: {{ $pool.keda.maxPods }}
  cooldownPeriod: {{ $pool.keda.cooldownSeconds }}
  pollingInterval: 10
  triggers:
    - type: metrics-api
      authenticationRef: { name: {{ $name }} }
      metadata:
        url: http://{{ include "reelq.name" $ }}.{{ $.Release.Namespace }}.svc:8000/admin/pools/{{ $poolName }}/demand
        valueLocation: jobs
        targetValue: {{ quote $pool.keda.jobsPerPod }}
        authMode: bearer
{{- end }}
{{- end }}
