# An autoscaling cluster for the KubeRay operator, 1.6 or later. Put your image in both places, then:
#
#   kubectl apply --filename cluster/kuberay/raycluster.yaml
#   export RAY_AUTH_TOKEN=$(kubectl get secret raybench --output jsonpath='{.data.auth_token}' | base64 -d)
#   kubectl port-forward service/raybench-head-svc 8265:8265 &
#   raybench sweep ideas/ --address http://127.0.0.1:8265 --gpus-per-trial 1 --lake s3://BUCKET/lake
#
# The head writes the lake. Give it the AWS settings in a secret named raybench-lake, or through its role.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: raybench
spec:
  rayVersion: 2.61.0
  # The operator makes a token, keeps it in a secret, and gives it to every container of the cluster.
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 120
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0"
    template:
      spec:
        restartPolicy: Never
        containers:
          - name: head
            image: REGISTRY/raybench:latest
            envFrom:
              - secretRef: {name: raybench-lake, optional: true}
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: worker
              image: REGISTRY/raybench:latest
              resources:
                requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
