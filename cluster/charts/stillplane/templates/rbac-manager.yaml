{{- if .Values.rbacManager.deploy }}
{{- $name := print (include "stillplane.name" .) "-rbac-manager" }}
{{- $allowed := print (include "stillplane.name" .) ":allowed-provider-permissions" }}
{{- $container := include "stillplane.container" (dict "root" . "resources" .Values.resourcesRBACManager "securityContext" .Values.securityContextRBACManager
      "env" (dict "LEADER_ELECTION" .Values.rbacManager.leaderElection) "extraEnv" .Values.extraEnvVarsRBACManager) }}
{{ include "stillplane.deployment" (dict "root" . "name" $name "values" .Values.rbacManager "account" "rbac-manager"
      "securityContext" .Values.podSecurityContextRBACManager "metricsPort" 8080) }}
      initContainers:
      - name: crossplane-init
        args: [rbac, init]
        {{- $container | nindent 8 }}
      containers:
      - name: crossplane
        args: {{ concat (list "rbac" "start" (print "--provider-clusterrole=" $allowed)) (.Values.rbacManager.args | default list) | toStrings | toJson }}
        {{- $container | nindent 8 }}
        {{- if .Values.metrics.enabled }}
        ports:
        - {name: metrics, containerPort: 8080}
        {{- end }}
---
# Bounds the further rights that a provider from Crossplane v1 may ask for.
{{ include "stillplane.aggregate" (list . $allowed "allowed-provider-permissions") }}
---
{{ include "stillplane.serviceAccount" (list . "rbac-manager" dict) }}
---
{{ include "stillplane.binding" (list . $name) }}
subjects:
- {kind: ServiceAccount, name: rbac-manager, namespace: {{ quote .Release.Namespace }}}
---
{{ include "stillplane.role" (list . $name "") }}
rules:
- {apiGroups: [apiextensions.crossplane.io], resources: [compositeresourcedefinitions], verbs: [get, list, watch]}
- {apiGroups: [pkg.crossplane.io], resources: [providerrevisions], verbs: [get, list, watch]}
- {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get, list, watch]}
- {apiGroups: [apps], resources: [deployments], verbs: [get, list, watch]}
# Some API servers demand these two of whoever sets an owner reference that blocks deletion.
- {apiGroups: [apiextensions.crossplane.io], resources: [compositeresourcedefinitions/finalizers], verbs: [update]}
- {apiGroups: [pkg.crossplane.io], resources: [providerrevisions/finalizers], verbs: [update]}
- {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], verbs: [get, list, watch, create, update, patch, escalate, bind]}
- {apiGroups: [rbac.authorization.k8s.io], resources: [clusterrolebindings], verbs: ["*"]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
- {apiGroups: [""], resources: [events], verbs: [create, update, patch]}
{{- end }}
