package usage

import (
	"context"
	"fmt"
	"slices"

	"github.com/crossplane/crossplane-runtime/v2/pkg/fieldpath"
	corev2 "github.com/crossplane/crossplane/apis/v2/core/v2"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stillplane/stillplane/internal/apply"
)

// establish puts a Usage into force.
func (p *pass) establish(ctx context.Context) error {
	for _, e := range []*end{p.u.of, p.u.by} {
		if e != nil && e.Name == "" {
			if err := p.resolve(ctx, e); err != nil {
				return failure{"ResolveSelectors", err}
			}
		}
	}
	// A missing user is no reason to leave the used object unprotected.
	owner, ownerErr := p.missingOwner(ctx)
	if err := p.protect(ctx, owner); err != nil {
		return err
	}
	if ownerErr != nil {
		return failure{"GetUsingResource", ownerErr}
	}
	p.reported = ""
	return p.markReady(ctx)
}

// missingOwner returns the reference to the using object, if the Usage lacks it.
// One that is there needs no check, as the garbage collector removes it, or the
// Usage, when that object goes.
func (p *pass) missingOwner(ctx context.Context) (*metav1.OwnerReference, error) {
	by := p.u.by
	if by == nil {
		return nil, nil
	}
	if slices.ContainsFunc(p.u.GetOwnerReferences(), by.is) {
		// Letting go of the watch would have the next Usage list the kind again.
		_, err := p.open(ctx, by, "")
		return nil, err
	}
	o, err := p.read(ctx, by, "")
	if err != nil {
		return nil, err
	}
	if o == nil {
		return nil, watchedf("the using resource, %s, does not exist", by)
	}
	return &metav1.OwnerReference{APIVersion: o.GetAPIVersion(), Kind: o.GetKind(), Name: o.GetName(), UID: o.GetUID()}, nil
}

func (p *pass) protect(ctx context.Context, owner *metav1.OwnerReference) error {
	// Opened before the lock is taken, which a slow list must not hold up, and
	// before the finalizer is added, which could not come off without it.
	if _, err := p.open(ctx, p.u.of, p.u.of.filter()); err != nil {
		return failure{"GetUsedResource", err}
	}
	if err := p.updateMetadata(ctx, owner); err != nil {
		return failure{"AddFinalizer", err}
	}
	defer p.lockUsed()()
	used, err := p.readUsed(ctx)
	if used == nil && err == nil {
		err = watchedf("the used resource, %s, does not exist", p.u.of)
	}
	if err != nil {
		return failure{"GetUsedResource", err}
	}
	return p.label(ctx, used, true)
}

func (p *pass) updateMetadata(ctx context.Context, owner *metav1.OwnerReference) error {
	metadata := map[string]any{}
	if !p.u.finalized() {
		metadata["finalizers"] = append(p.u.GetFinalizers(), finalizer)
	}
	if details := p.u.details(); p.u.GetAnnotations()[annotationDetails] != details {
		metadata["annotations"] = map[string]any{annotationDetails: details}
	}
	if owner != nil {
		metadata["ownerReferences"] = append(p.u.GetOwnerReferences(), *owner)
	}
	if len(metadata) == 0 {
		return nil
	}
	return p.patch(ctx, map[string]any{"metadata": metadata})
}

func (p *pass) markReady(ctx context.Context) error {
	status := corev2.ConditionedStatus{Conditions: apply.Conditions(p.u.Unstructured)}
	have, want := status.GetCondition(corev2.TypeReady), corev2.Available().WithObservedGeneration(p.u.GetGeneration())
	if have.Status == want.Status {
		// Crossplane v1.20 stamps no generation.
		if have.ObservedGeneration == want.ObservedGeneration || have.ObservedGeneration == 0 {
			return nil
		}
		want.LastTransitionTime = have.LastTransitionTime
	}
	others := slices.DeleteFunc(status.Conditions, func(c corev2.Condition) bool { return c.Type == want.Type })

	o := p.u.DeepCopy()
	err := fieldpath.Pave(o.Object).SetValue("status.conditions", append(others, want))
	if err == nil {
		o, err = p.index.informers[p.u.key.kind].Client(o.GetNamespace()).UpdateStatus(ctx, o, metav1.UpdateOptions{FieldManager: apply.ManagerCore})
	}
	if err != nil {
		return fmt.Errorf("cannot update the Usage's status: %w", err)
	}
	p.report(corev1.EventTypeNormal, "UsageConfigured", "The Usage is in force")
	return p.wrote(o)
}
