{{- $name := include "stillplane.name" . }}
{{- $options := .Values.monitoring }}
{{- if $options.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ quote .Release.Namespace }}
  {{ include "stillplane.labels" (list . $options.dashboard.labels) }}
data:
  stillplane.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}

{{- if $options.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  {{ include "stillplane.labels" (list . $options.alerts.labels) }}
spec: {{ .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if $options.podMonitor.enabled }}
{{- if not .Values.metrics.enabled }}{{ fail "monitoring.podMonitor needs metrics.enabled" }}{{ end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  {{ include "stillplane.labels" (list . $options.podMonitor.labels) }}
spec:
  selector:
    matchLabels: {app: {{ $name }}, release: {{ quote .Release.Name }}}
  podMetricsEndpoints:
  - port: metrics
{{- end }}
