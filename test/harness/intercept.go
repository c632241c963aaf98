package harness

import (
	"errors"
	"sync/atomic"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// BeforeDelete has the API server call f, and wait for it, before it deletes the
// named object. It returns once that is in force.
func (k Kind) BeforeDelete(name string, f func()) {
	e := k.env
	e.T.Helper()
	var probed atomic.Bool
	config := e.webhook(func(request Object) Object {
		if request["dryRun"] == true {
			probed.Store(true)
		} else {
			f()
		}
		return Object{"allowed": true}
	})
	hook := e.Name("before-delete") + ".example.org"
	e.clusterKind("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration").Temporary(hook,
		`webhooks: [{name: %s, clientConfig: %s, sideEffects: NoneOnDryRun, admissionReviewVersions: [v1], timeoutSeconds: 30, failurePolicy: Ignore,
		  matchConditions: [{name: named, expression: "request.name == '%s'"}],
		  rules: [{apiGroups: [%q], apiVersions: ["*"], resources: [%s], operations: [DELETE]}]}]`,
		hook, config, name, k.Group(), k.Plural)
	e.Eventually(func() error {
		if err := k.TryDelete(name, metav1.DeleteOptions{DryRun: []string{metav1.DryRunAll}}); err != nil || probed.Load() {
			return err
		}
		return errors.New("the API server does not call the webhook")
	})
}
