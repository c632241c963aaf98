{{- $name := include "stillplane.name" . }}
{{- if .Values.serviceAccount.create }}
{{ include "stillplane.serviceAccount" (list . $name .Values.serviceAccount.customAnnotations) }}
{{- end }}
---
{{ include "stillplane.binding" (list . $name) }}
subjects:
- {kind: ServiceAccount, name: {{ include "stillplane.account" . | quote }}, namespace: {{ quote .Release.Namespace }}}
---
{{ include "stillplane.aggregate" (list . $name "crossplane") }}
---
{{ include "stillplane.role" (list . (print $name ":system:aggregate-to-crossplane") "crossplane") }}
rules:
- {apiGroups: {{ include "stillplane.groups" . }}, resources: ["*"], verbs: ["*"]}
- {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions, customresourcedefinitions/status], verbs: ["*"]}
- {apiGroups: [""], resources: [serviceaccounts, services], verbs: ["*"]}
- {apiGroups: [""], resources: [events], verbs: [create, update, patch, delete]}
{{- $write := "[get, list, watch, create, update, patch, delete]" }}
- {apiGroups: [""], resources: [secrets, configmaps], verbs: {{ $write }}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: {{ $write }}}
- {apiGroups: [apps], resources: [deployments], verbs: {{ $write }}}
- {apiGroups: [admissionregistration.k8s.io], resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations], verbs: {{ $write }}}
