# `umbra-cluster` as a KubeRay RayJob, for KubeRay 1.6 or later. It has not been run.
# Supply an image with Drillyard and a CUDA build of torch, and a volume claim named drillyard-runs.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: drillyard
spec:
  entrypoint: drillyard train umbra-cluster --out /runs/umbra --resume
  backoffLimit: 2  # a new cluster then resumes from the last checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # the driver alone runs here
      template:
        spec:
          securityContext: {fsGroup: 100}  # the group of Ray's images, which may then write the volume
          containers:
            - name: head
              image: YOUR_IMAGE
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: runs, mountPath: /runs}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: drillyard-runs}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: YOUR_IMAGE
                resources:
                  limits: {cpu: "32", memory: 128Gi, nvidia.com/gpu: "4"}
