package pkg

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	pkgv1 "github.com/crossplane/crossplane/apis/v2/pkg/v1"
	pkgv1beta1 "github.com/crossplane/crossplane/apis/v2/pkg/v1beta1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stillplane/stillplane/internal/controller/pkg/depend"
	"github.com/stillplane/stillplane/internal/controller/steady"
	"github.com/stillplane/stillplane/internal/initializer"
	"github.com/stillplane/stillplane/internal/pkgstore"
)

// resolve is the pass over the Lock. It tries every unmet dependency, so that a
// bad one holds up only its own dependants.
func (m *manager) resolve(ctx context.Context, lock *pkgv1beta1.Lock) error {
	graph, stale, err := m.living(ctx, lock.Packages)
	if err != nil {
		return err
	}
	err = steady.Edit(ctx, m.Env, lock, func(l *pkgv1beta1.Lock) {
		l.Packages = slices.DeleteFunc(l.Packages, func(e depend.Entry) bool { return slices.Contains(stale, e.Name) })
		guard(l)
	})
	if err != nil || len(lock.Packages) == 0 {
		steady.Unset(lock, pkgv1beta1.TypeResolved)
		return err
	}

	wants, cycle := graph.Wants(m.Upgrades || m.Downgrades)
	problems := make([]error, len(wants), len(wants)+1)
	var all sync.WaitGroup
	for i, w := range wants {
		all.Go(func() {
			if err := m.supply(ctx, w); err != nil {
				problems[i] = fmt.Errorf("for %s: %w", w.Repository, err)
			}
		})
	}
	all.Wait()
	if cycle != nil {
		problems = append(problems, steady.Await(cycle))
	}
	switch err = errors.Join(problems...); {
	case err == nil:
		steady.Set(lock, pkgv1beta1.ResolutionSucceeded())
	case !steady.IsOvertaken(err):
		steady.Set(lock, pkgv1beta1.ResolutionFailed(errors.New(steady.Brief(err))))
	}
	return err
}

// living returns the entries, of which those on their way out want nothing, and
// the names of those whose revision is gone.
func (m *manager) living(ctx context.Context, entries []depend.Entry) (graph depend.Graph, stale []string, err error) {
	for _, e := range entries {
		if k := kindOf(e); k != nil {
			rev, parent := k.revision(), k.pkg()
			err := m.confirmed(ctx, e.Name, rev)
			if apierrors.IsNotFound(err) {
				stale = append(stale, e.Name)
				continue
			}
			if owner := metav1.GetControllerOf(rev); err == nil && owner != nil && owner.Kind == k.name {
				err = m.confirmed(ctx, owner.Name, parent)
			}
			if client.IgnoreNotFound(err) != nil {
				return nil, nil, fmt.Errorf("cannot check the entry of %s: %w", e.Name, err)
			}
			if err != nil || rev.GetDesiredState() == pkgv1.PackageRevisionInactive || cmp.Or(rev.GetDeletionTimestamp(), parent.GetDeletionTimestamp()) != nil {
				e.Dependencies = nil
			}
		}
		graph = append(graph, e)
	}
	return graph, stale, nil
}

// confirmed is a cached read that takes only the API server's word for absence.
func (m *manager) confirmed(ctx context.Context, name string, o client.Object) error {
	if err := m.Client.Get(ctx, client.ObjectKey{Name: name}, o); !apierrors.IsNotFound(err) {
		return err
	}
	return m.Live.Get(ctx, client.ObjectKey{Name: name}, o)
}

// supply installs a missing dependency, or moves one to a better version.
func (m *manager) supply(ctx context.Context, w depend.Want) error {
	k := kinds[w.Kind]
	if k == nil {
		return steady.Await(fmt.Errorf("%q is not a kind of package", w.Kind))
	}
	all := k.pkgs()
	if err := m.Client.List(ctx, all); err != nil {
		return fmt.Errorf("cannot list %ss: %w", k.name, err)
	}
	existing := k.pkg()
	if i := slices.IndexFunc(all.GetPackages(), func(p pkgv1.Package) bool { return pkgstore.Repository(p.GetSource()) == w.Repository }); i >= 0 {
		existing = all.GetPackages()[i]
		if source, version := depend.Coordinates(existing.GetSource()); w.Installed == nil || depend.Meets(source, version, w.Constraints...) {
			return nil // Its revision has yet to join the Lock.
		}
	} else if w.Installed != nil {
		return steady.Await(fmt.Errorf("no %s has it as its package", k.name))
	}

	ref, err := w.Choose(func() ([]string, error) {
		src, err := m.Store.Locate(ctx, w.Repository, existing.GetPackagePullSecrets(), nil)
		if err != nil {
			return nil, err
		}
		return m.Store.Tags(ctx, src)
	}, m.Downgrades)
	if err != nil {
		return err
	}
	if w.Installed != nil {
		return steady.Edit(ctx, m.Env, existing, func(p pkgv1.Package) { p.SetSource(ref) })
	}
	o, err := initializer.Package{Kind: k.name, Reference: ref}.Object()
	if err != nil {
		return err
	}
	err = m.Live.Create(ctx, o)
	if apierrors.IsAlreadyExists(err) && m.Live.Get(ctx, client.ObjectKeyFromObject(o), existing) == nil && pkgstore.Repository(existing.GetSource()) == w.Repository {
		return nil // The cache had not heard of it.
	}
	if err != nil {
		return fmt.Errorf("cannot create its %s: %w", k.name, err)
	}
	return nil
}
