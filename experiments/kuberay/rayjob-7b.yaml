# `qwen-7b-full` as a KubeRay RayJob, for KubeRay 1.6 or later. It has not been run.
# Supply an image with Drillyard, a CUDA build of torch, and vLLM in an environment of its own at /opt/vllm;
# and a secret named drillyard-store with the bucket's AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: drillyard-7b
spec:
  entrypoint: drillyard train qwen-7b-full --out s3://YOUR_BUCKET/qwen-7b --resume cluster.vllm.command=/opt/vllm/bin/vllm
  backoffLimit: 3  # a new cluster then resumes from the store
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # the driver alone runs here
      template:
        spec:
          securityContext: {fsGroup: 100}
          containers:
            - name: head
              image: YOUR_IMAGE
              envFrom:
                - secretRef: {name: drillyard-store}
              resources:
                # The run's local copy holds three checkpoints of 92 GB while one is being replaced.
                limits: {cpu: "8", memory: 32Gi, ephemeral-storage: 400Gi}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            securityContext: {fsGroup: 100}
            containers:
              - name: worker
                image: YOUR_IMAGE
                resources:
                  limits: {cpu: "64", memory: 512Gi, ephemeral-storage: 300Gi, nvidia.com/gpu: "8"}
