# Every field of Resources mode, as an API server stores it.
metadata:
  name: buckets
  labels: {tier: gold}
  annotations: {owner: storage}
spec:
  compositeTypeRef: {apiVersion: example.org/v1, kind: XBucket}
  writeConnectionSecretsToNamespace: secrets
  patchSets:
  - name: common
    patches:
    - type: CombineFromComposite
      toFieldPath: metadata.annotations.id
      combine:
        strategy: string
        string: {fmt: "%s-%s"}
        variables: [{fromFieldPath: spec.a}, {fromFieldPath: spec.b}]
  resources:
  - name: bucket
    base: {apiVersion: v1, kind: ConfigMap, data: {z: "1", a: "2"}}
    connectionDetails:
    - {name: port, type: FromValue, value: "443"}
    - {name: url, fromFieldPath: data.url}
    - {fromConnectionSecretKey: token}
    readinessChecks:
    - {type: MatchCondition, matchCondition: {type: Ready, status: "True"}}
    - {type: MatchString, fieldPath: data.state, matchString: up}
    - {type: MatchInteger, fieldPath: data.count, matchInteger: 3}
    patches:
    - {type: PatchSet, patchSetName: common}
    - type: FromCompositeFieldPath
      fromFieldPath: spec.size
      toFieldPath: data.size
      policy: {fromFieldPath: Required, mergeOptions: {keepMapValues: true, appendSlice: false}}
      transforms:
      - {type: map, map: {small: 1, large: {gb: 2.5}}}
      - {type: map, map: {}}
      - {type: math, math: {type: Multiply, multiply: 0, clampMin: 1, clampMax: 2}}
      - type: match
        match:
          fallbackTo: Input
          patterns: [{type: literal, literal: a, result: [1]}, {type: regexp, regexp: "^b", result: b}]
      - {type: match, match: {fallbackTo: Value, fallbackValue: 7}}
      - {type: string, string: {type: Format, fmt: "%v", trim: x, convert: ToUpper, join: {separator: ""}}}
      - {type: string, string: {type: Regexp, regexp: {match: (a), group: 0}}}
      - {type: convert, convert: {toType: float64, format: quantity}}
