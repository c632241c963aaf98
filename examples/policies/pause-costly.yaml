# Every write to a database may restart it. Whatever the cause of its spin, it
# is not written again until someone edits the XR or requests a reconcile.
apiVersion: apiextensions.crossplane.io/v1alpha1
kind: DampingPolicy
metadata:
  name: pause-costly
spec:
  priority: 30
  match: resource.apiVersion.startsWith('rds.aws.')
  action: Pause
