# To debug a loop at full speed, label its XR example.org/damping=observe. The
# spin is reported, and nothing is held.
apiVersion: apiextensions.crossplane.io/v1alpha1
kind: DampingPolicy
metadata:
  name: observe-labelled
spec:
  priority: 100
  match: >-
    'example.org/damping' in xr.labels && xr.labels['example.org/damping'] == 'observe'
  action: Observe
