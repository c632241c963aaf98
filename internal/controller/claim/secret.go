package claim

import (
	"context"
	"fmt"
	"time"

	"github.com/crossplane/crossplane-runtime/v2/pkg/meta"
	"github.com/crossplane/crossplane-runtime/v2/pkg/resource"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stillplane/stillplane/internal/apply"
	"github.com/stillplane/stillplane/internal/spin"
	"github.com/stillplane/stillplane/internal/watch"
)

var secretKey = watch.Key{GVK: corev1.SchemeGroupVersion.WithKind("Secret"), Lazy: true}

// copySecret keeps the claim's connection secret equal to its XR's.
func (p *pass) copySecret(ctx context.Context) error {
	const ref = "writeConnectionSecretToRef"
	from := types.NamespacedName{Namespace: text(p.xr, "spec", ref, "namespace"), Name: text(p.xr, "spec", ref, "name")}
	to := types.NamespacedName{Namespace: p.claim.GetNamespace(), Name: text(p.claim, "spec", ref, "name")}
	if from.Name == "" || to.Name == "" {
		return nil
	}
	secrets, err := p.deps.Use(ctx, secretKey)
	if err != nil {
		return err
	}
	source, err := p.deps.Get(ctx, secrets, from)
	switch {
	case err != nil:
		return fmt.Errorf("cannot get composite resource's connection secret: %w", err)
	case source == nil:
		return watchedError(fmt.Sprintf("cannot get composite resource's connection secret: Secret %q not found", from))
	case !metav1.IsControlledBy(source, p.xr):
		// Otherwise an XR could be pointed at any Secret to have it copied out.
		return watchedError(fmt.Sprintf("cannot establish control of existing connection secret: Secret %q is not controlled by composite resource %q", from, p.xrName))
	}
	live, err := p.deps.Get(ctx, secrets, to)
	if err == nil {
		err = p.writeSecret(ctx, secrets, to, live, without(source.Object["data"], nil))
	}
	if err != nil {
		return fmt.Errorf("cannot create or update connection secret: %w", err)
	}
	return nil
}

func (p *pass) writeSecret(ctx context.Context, secrets *watch.Informer, name types.NamespacedName, live *unstructured.Unstructured, data map[string]any) error {
	intent := apply.Hash([]any{name.Name, data})
	change := apply.Change{Path: spin.PathExistence, Want: 1}
	next := &unstructured.Unstructured{Object: map[string]any{"type": string(resource.SecretTypeConnection)}}
	next.SetGroupVersionKind(secretKey.GVK)
	next.SetName(name.Name)
	if live != nil {
		if err := mayOverwrite(live, p.claim); err != nil {
			return err
		}
		have := without(live.Object["data"], nil)
		if apply.Equal(have, data) {
			p.fights[targetSecret].intent = intent
			return nil
		}
		next, change = live.DeepCopy(), apply.Change{Path: "data", Want: apply.Hash(data), Have: apply.Hash(have), Managers: writers(live)}
	}
	next.Object["data"] = data
	meta.AddOwnerReference(next, meta.AsController(meta.TypedReferenceTo(p.claim, p.claim.GroupVersionKind())))

	_, err := p.unlessHeld(targetSecret, next, intent, []apply.Change{change}, func() (err error) {
		client := secrets.Client(name.Namespace)
		if live != nil {
			next, err = client.Update(ctx, next, metav1.UpdateOptions{FieldManager: apply.ManagerCore})
		} else if err = p.confirm(ctx); err == nil {
			next, err = client.Create(ctx, next, metav1.CreateOptions{FieldManager: apply.ManagerCore})
		}
		if err != nil {
			return err
		}
		p.deps.Wrote(secrets, next)
		p.unrecorded = time.Now()
		p.say(reasonPropagate, "Successfully propagated connection details from composite resource")
		return nil
	})
	return err
}

// mayOverwrite accepts the claim's own Secret, and a connection secret that has
// lost its controller, as after a restore.
func mayOverwrite(secret, claim *unstructured.Unstructured) error {
	const fix = "name another in spec.writeConnectionSecretToRef"
	switch owner := metav1.GetControllerOf(secret); {
	case owner == nil && text(secret, "type") != string(resource.SecretTypeConnection):
		return watchedError(fmt.Sprintf("Secret %q exists and is not a connection secret; %s", secret.GetName(), fix))
	case owner != nil && owner.UID != claim.GetUID():
		return watchedError(fmt.Sprintf("Secret %q is controlled by %s %q; %s", secret.GetName(), owner.Kind, owner.Name, fix))
	}
	return nil
}
