//go:build linux

package image

import (
	"os"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/stillplane/stillplane/internal/version"
	h "github.com/stillplane/stillplane/test/harness"
)

const someImage = "image: {repository: registry.invalid/stillplane}\n"

// render returns our chart's objects, by kind and name.
func render(t *testing.T, values string) map[string]h.Object {
	t.Helper()
	if _, err := helm(t, "", values, "lint", "--strict", ourChart); err != nil {
		t.Fatal(err)
	}
	objects := map[string]h.Object{}
	for document := range strings.SplitSeq(must(helm(t, "", values, "template", "crossplane", ourChart)), "\n---") {
		var o h.Object
		if err := yaml.UnmarshalStrict([]byte(document), &o); err != nil {
			t.Fatalf("%v:\n%s", err, document)
		}
		objects[o.Str("kind")+"/"+o.Name()] = o
	}
	return objects
}

func TestChartValues(t *testing.T) {
	const (
		core, rbac = "Deployment/crossplane", "Deployment/crossplane-rbac-manager"
		pod        = "spec.template.spec."
	)
	var alerts h.Object
	if err := yaml.Unmarshal(must(os.ReadFile(ourChart+"/monitoring/alerts.yaml")), &alerts); err != nil {
		t.Fatal(err)
	}
	for name, tc := range map[string]struct {
		values string
		// want has nil for an object that must be absent.
		want map[string][]h.Check
	}{
		"defaults": {someImage, map[string][]h.Check{
			core:                             {h.Has(pod+"containers[0].image", "registry.invalid/stillplane:v"+version.Release)},
			"ConfigMap/crossplane-dashboard": nil, "PrometheusRule/crossplane": nil, "PodMonitor/crossplane": nil,
		}},
		"digest": {"image: {repository: 'registry.invalid/s@sha256:1', ignoreTag: true}", map[string][]h.Check{
			rbac: {h.Has(pod+"initContainers[0].image", "registry.invalid/s@sha256:1")},
		}},
		"monitoring": {someImage + `metrics: {enabled: true, port: 9090}
monitoring: {dashboard: {enabled: true}, alerts: {enabled: true, labels: {team: a}}, podMonitor: {enabled: true}}`, map[string][]h.Check{
			"ConfigMap/crossplane-dashboard": {
				h.Has("data[stillplane.json]", string(must(os.ReadFile(ourChart+"/monitoring/dashboard.json")))),
				h.Has("metadata.labels.grafana_dashboard", "1"),
			},
			"PrometheusRule/crossplane": {h.Has("spec", alerts), h.Has("metadata.labels.team", "a")},
			"PodMonitor/crossplane":     {h.Has("spec.podMetricsEndpoints[0].port", "metrics")},
			core:                        {h.Has("spec.template.metadata.annotations[prometheus.io/port]", "9090"), h.Has(pod+"containers[0].ports[1].name", "metrics")},
		}},
		"each pod has its own placement": {someImage + `nodeSelector: {a: b}
hostNetwork: true
priorityClassName: high
revisionHistoryLimit: 0
customLabels: {app: mine, team: a}
sidecarsCrossplane: [{name: side, image: "{{ .Release.Name }}"}]
rbacManager: {tolerations: [{key: k}]}`, map[string][]h.Check{
			core: {
				h.Has(pod+"nodeSelector.a", "b"), h.Has(pod+"hostNetwork", true), h.Has(pod+"tolerations", nil), h.Has("spec.revisionHistoryLimit", 0),
				h.Has("spec.template.metadata.labels.app", "crossplane"), h.Has("spec.template.metadata.labels.team", "a"), h.Has(pod+"containers[1].image", "crossplane"),
			},
			rbac: {h.Has(pod+"nodeSelector", nil), h.Has(pod+"hostNetwork", nil), h.Has(pod+"tolerations[0].key", "k"), h.Has(pod+"priorityClassName", "high")},
		}},
		"no rules for people": {someImage + "rbacManager: {skipAggregatedClusterRoles: true}", map[string][]h.Check{
			"ClusterRole/crossplane-admin": {h.Len("aggregationRule.clusterRoleSelectors", 1)}, "ClusterRole/crossplane:aggregate-to-admin": nil,
		}},
	} {
		t.Run(name, func(t *testing.T) {
			objects := render(t, tc.values)
			for key, checks := range tc.want {
				if checks == nil && objects[key] != nil {
					t.Errorf("%s is there", key)
				}
				if err := objects[key].Check(checks...); checks != nil && err != nil {
					t.Errorf("%s: %v", key, err)
				}
			}
		})
	}
}

func TestChartRefusesValuesThatCannotWork(t *testing.T) {
	for values, want := range map[string]string{
		"{}": "set image.repository",
		someImage + "serviceAccount: {create: false}":                   "serviceAccount.name is needed",
		someImage + "registryCaBundleConfig: {name: ca}":                "needs both name and key",
		someImage + "monitoring: {podMonitor: {enabled: true}}":         "needs metrics.enabled",
		someImage + "rbacManager: {replicas: 2, leaderElection: false}": "crossplane-rbac-manager need leaderElection",
	} {
		if _, err := helm(t, "", values, "template", ourChart); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with %q", values, err, want)
		}
	}
}
