apiVersion: example.org/v1
kind: AppConfig
metadata:
  name: shop
  namespace: default
spec:
  environments: [dev, prod]
  settings:
    currency: EUR
