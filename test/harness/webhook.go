package harness

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"sync/atomic"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// webhook serves a review API until the test ends, and returns its clientConfig.
// Admission and conversion reviews share their envelope.
func (e *Env) webhook(respond func(request Object) Object) string {
	s := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var review Object
		if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		request, _ := review["request"].(map[string]any)
		response := respond(request)
		response["uid"] = request["uid"]
		w.Header().Set("Content-Type", "application/json")
		// A failed write reaches the test as the API server's error.
		_, _ = io.WriteString(w, JSON(Object{"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response}))
	}))
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.StartTLS()
	e.T.Cleanup(s.Close)
	return fmt.Sprintf("{url: %q, caBundle: %s}", s.URL, JSON(certificatePEM(s)))
}

// Mutate installs a mutating webhook for the kind, and returns once it is in
// force. It applies the JSON patch that mutate returns.
func (k Kind) Mutate(mutate func(Object) []Object) {
	e := k.env
	e.T.Helper()
	const probe = "webhook-probe"
	var called atomic.Bool
	config := e.webhook(func(request Object) Object {
		called.Store(true)
		o, _ := request["object"].(map[string]any)
		if Object(o).Name() == probe {
			return Object{"allowed": true}
		}
		return Object{"allowed": true, "patchType": "JSONPatch", "patch": []byte(JSON(mutate(o)))}
	})
	e.clusterKind("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration").Temporary(k.CRDName(),
		`webhooks: [{name: %s, clientConfig: %s, sideEffects: None, admissionReviewVersions: [v1], timeoutSeconds: 30,
		  rules: [{apiGroups: [%s], apiVersions: ["*"], resources: [%s], operations: [CREATE, UPDATE]}]}]`,
		k.CRDName(), config, k.Group(), k.Plural)
	e.Eventually(func() error {
		k.Create(probe, "")
		k.Delete(probe)
		if !called.Load() {
			return errors.New("the API server does not call the webhook")
		}
		return nil
	})
}

// Conversion serves a conversion webhook that changes only apiVersion, so that
// a field which the other version lacks is lost. It returns the CRD's conversion
// field, for Kind.InstallWith.
func (e *Env) Conversion() string {
	return e.ConversionBy(func(Object) error { return nil })
}

// ConversionBy is Conversion that also edits each object, which by then has the
// apiVersion that it is wanted in.
func (e *Env) ConversionBy(convert func(Object) error) string {
	config := e.webhook(func(request Object) Object {
		objects := request.List("objects")
		for _, o := range objects {
			o["apiVersion"] = request["desiredAPIVersion"]
			if err := convert(o); err != nil {
				return Object{"result": Object{"status": "Failure", "message": err.Error()}}
			}
		}
		return Object{"result": Object{"status": "Success"}, "convertedObjects": objects}
	})
	return "conversion: {strategy: Webhook, webhook: {conversionReviewVersions: [v1], clientConfig: " + config + "}}"
}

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
