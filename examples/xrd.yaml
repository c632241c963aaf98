apiVersion: apiextensions.crossplane.io/v2
kind: CompositeResourceDefinition
metadata:
  name: appconfigs.example.org
spec:
  group: example.org
  scope: Namespaced
  names:
    kind: AppConfig
    plural: appconfigs
  versions:
  - name: v1
    served: true
    referenceable: true
    schema:
      openAPIV3Schema:
        type: object
        required: [spec]
        properties:
          spec:
            type: object
            required: [environments]
            properties:
              environments:
                description: Each environment gets a ConfigMap.
                type: array
                x-kubernetes-list-type: set
                items:
                  type: string
              settings:
                description: The data of every ConfigMap.
                type: object
                additionalProperties:
                  type: string
