package usage

import (
	"net/http"
	"strings"
	"testing"

	admissionv1 "k8s.io/api/admission/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"
)

const secret = `{"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "a"}, "data": {"key": "hunter2"}}`

func request(operation admissionv1.Operation, object, options string) (req admission.Request) {
	req.Operation, req.OldObject.Raw, req.Options.Raw = operation, []byte(object), []byte(options)
	return req
}

func TestABadRequestIsRefused(t *testing.T) {
	for want, req := range map[string]admission.Request{
		"only DELETE":        request(admissionv1.Update, secret, ""),
		"no valid oldObject": request(admissionv1.Delete, strings.Replace(secret, "kind", "sort", 1), ""),
		"options":            request(admissionv1.Delete, secret, "["),
	} {
		got := (&guard{}).Handle(t.Context(), req)
		if message := got.Result.Message; got.Allowed || got.Result.Code != http.StatusBadRequest || !strings.Contains(message, want) || strings.Contains(message, "hunter2") {
			t.Errorf("got %v, want a 400 with %q", got.Result, want)
		}
	}
}

func TestThePolicyToReplay(t *testing.T) {
	for options, want := range map[string]metav1.DeletionPropagation{
		"":                                    metav1.DeletePropagationBackground,
		`{"propagationPolicy": "Foreground"}`: metav1.DeletePropagationForeground,
		`{"orphanDependents": true}`:          metav1.DeletePropagationOrphan,
		`{"orphanDependents": false}`:         metav1.DeletePropagationBackground,
	} {
		if _, got, err := decodeDeletion(request(admissionv1.Delete, secret, options)); err != nil || got != want {
			t.Errorf("%s: got %s, %v; want %s", options, got, err, want)
		}
	}
}
