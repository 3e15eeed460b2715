# See docs/guides/kubernetes.md. The chart holds no secret: it names Secrets that you have made.

# Your build of reelq's Dockerfile, with its tag.
image: ""
# Its build with `--target api`, for the API and the migration. By default they use `image` too.
apiImage: ""
imagePullSecrets: []

# Every pod gets this Secret's keys as variables. It holds REELQ_DATABASE_URL and REELQ_REDIS_URL,
# and any of AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and HF_TOKEN.
secret: reelq
# The first admin key. Only the API gets it.
adminKey: { name: reelq-admin, key: key }
# A read-only admin key, for KEDA and Prometheus.
monitorKey: { name: reelq-monitor, key: key }

# Variables for every pod. REELQ_STORAGE_URL is required.
env: {}
# An existing service account for every pod, such as one with an IAM role.
serviceAccountName: ""
# The image's user has the id 1000.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }

api:
  replicas: 2
  serviceType: ClusterIP
  resources:
    requests: { cpu: 500m, memory: 1Gi }
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  priorityClassName: ""
  runtimeClassName: ""
  # Further volumes, and where the container mounts them.
  volumes: []
  volumeMounts: []

# Each pool is one Deployment of workers. It may override any value under `worker`.
pools:
  - name: default
    model: nvidia/Cosmos3-Nano

worker:
  # The number of pods, unless KEDA sets it.
  pods: 1
  # The GPUs of each pod. `args` must put them to use, such as [--replicas, 8] for 8.
  gpus: 1
  args: []
  # How long a pod that is told to stop may go on with its jobs.
  graceSeconds: 240
  # Ranks exchange tensors through /dev/shm.
  sharedMemory: 16Gi
  # A volume for downloaded models, such as {persistentVolumeClaim: {claimName: models}}. Without
  # one, each pod downloads its own.
  cache: {}
  env: {}
  # The GPUs are added to these. Raise them for more than one GPU, and for offload.
  resources:
    requests: { cpu: 4, memory: 32Gi, ephemeral-storage: 20Gi }
  affinity: {}
  podAnnotations: {}
  priorityClassName: ""
  # Some clusters need `nvidia` here.
  runtimeClassName: ""
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  tolerations:
    - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
  keda:
    enabled: false
    minPods: 0
    maxPods: 4
    # KEDA runs one pod for this many jobs that are waiting or running.
    jobsPerPod: 10
    # The last pod stops after this long without a job.
    cooldownSeconds: 600

serviceMonitor:
  enabled: false
  interval: 30s
  # The labels by which your Prometheus selects ServiceMonitors.
  labels: {}
