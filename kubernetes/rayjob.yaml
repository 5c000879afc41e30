# One sweep on Kubernetes, with KubeRay. Edit the values marked EDIT, and then:
#   kubectl apply -f kubernetes/rayjob.yaml
#   kubectl logs -f job/headsweep
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: headsweep
spec:
  entrypoint: headsweep run sweeps/confhead-demo.yaml  # EDIT: a file in the image
  shutdownAfterJobFinishes: true
  backoffLimit: 3  # a new cluster resumes the sweep if the head is lost
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300, upscalingMode: Aggressive}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # it searches and mirrors, and never trains
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: head
              image: &image YOUR-REGISTRY/headsweep  # EDIT: built from the Dockerfile
              env: &env
                - {name: HEADSWEEP_STORAGE, value: "s3://YOUR-BUCKET/headsweep"}  # EDIT
                - {name: HEADSWEEP_MAX_WORKERS, value: "4"}  # EDIT: as maxReplicas, which the head can't see
              envFrom: &secrets  # AWS_ACCESS_KEY_ID and the like, or MLFLOW_TRACKING_URI
                - secretRef: {name: headsweep, optional: true}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4  # EDIT
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: worker
                image: *image
                env: *env
                envFrom: *secrets
                resources:
                  requests: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
