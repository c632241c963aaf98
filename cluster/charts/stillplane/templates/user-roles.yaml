{{- /* Roles to bind people to. The RBAC manager adds the kinds of XRDs and providers to them. */}}
{{- if .Values.rbacManager.deploy }}
{{- $name := include "stillplane.name" . }}
{{- $read := "[get, list, watch]" }}
{{ include "stillplane.binding" (list . (print $name "-admin")) }}
subjects:
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "{{ $name }}:masters"}
{{- range $role := list "admin" "edit" "view" "browse" }}
---
{{ include "stillplane.aggregate" (list $ (print $name "-" $role) $role) }}
{{- if not $.Values.rbacManager.skipAggregatedClusterRoles }}
---
{{ include "stillplane.role" (list $ (print $name ":aggregate-to-" $role) $role) }}
rules:
- {apiGroups: [""], resources: [events], verbs: {{ $read }}}
{{- if eq $role "browse" }}
- {apiGroups: [apiextensions.crossplane.io], resources: ["*"], verbs: {{ $read }}}
{{- else }}
- {apiGroups: {{ include "stillplane.groups" $ }}, resources: ["*"], verbs: {{ ternary $read `["*"]` (eq $role "view") }}}
- {apiGroups: [""], resources: [namespaces], verbs: {{ ternary `["*"]` $read (eq $role "admin") }}}
{{- end }}
{{- if has $role (list "admin" "edit") }}
- {apiGroups: [""], resources: [secrets], verbs: ["*"]}
{{- end }}
{{- if eq $role "admin" }}
- {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: {{ $read }}}
- {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles, roles], verbs: {{ $read }}}
- {apiGroups: [rbac.authorization.k8s.io], resources: [clusterrolebindings, rolebindings], verbs: ["*"]}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
