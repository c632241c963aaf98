package initializer

import (
	"context"
	"reflect"
	"slices"

	xpv1alpha1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1alpha1"
	pkgv1beta1 "github.com/crossplane/crossplane/apis/v2/pkg/v1beta1"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

func (i *Initializer) defaultObjects() []client.Object {
	objects := []client.Object{
		&pkgv1beta1.Lock{ObjectMeta: metav1.ObjectMeta{Name: "lock"}},
		&pkgv1beta1.DeploymentRuntimeConfig{ObjectMeta: metav1.ObjectMeta{Name: "default"}},
	}
	if len(i.Activations) == 0 {
		return objects
	}
	policy := &xpv1alpha1.ManagedResourceActivationPolicy{ObjectMeta: metav1.ObjectMeta{Name: "default"}}
	for _, a := range i.Activations {
		policy.Spec.Activations = append(policy.Spec.Activations, xpv1alpha1.ActivationPolicy(a))
	}
	return append(objects, policy)
}

func describe(o client.Object) string {
	return reflect.TypeOf(o).Elem().Name() + " " + o.GetName()
}

func (i *Initializer) createIfAbsent(ctx context.Context, o client.Object) error {
	if err := i.Client.Get(ctx, client.ObjectKeyFromObject(o), o); !apierrors.IsNotFound(err) {
		return err
	}
	return i.Client.Create(ctx, o)
}

// removeOldWebhooks removes the webhooks with which Crossplane v1 validates
// XRDs and Compositions. Nothing serves them now, and they fail closed.
func (i *Initializer) removeOldWebhooks(ctx context.Context) error {
	config := &admissionv1.ValidatingWebhookConfiguration{}
	if err := i.Client.Get(ctx, client.ObjectKey{Name: "crossplane"}, config); err != nil {
		return client.IgnoreNotFound(err)
	}
	before := len(config.Webhooks)
	config.Webhooks = slices.DeleteFunc(config.Webhooks, func(w admissionv1.ValidatingWebhook) bool {
		return w.Name == "compositeresourcedefinitions.apiextensions.crossplane.io" || w.Name == "compositions.apiextensions.crossplane.io"
	})
	switch len(config.Webhooks) {
	case before:
		return nil
	case 0:
		return i.Client.Delete(ctx, config, client.Preconditions{ResourceVersion: &config.ResourceVersion})
	default:
		return i.Client.Update(ctx, config)
	}
}
