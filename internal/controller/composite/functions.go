package composite

import (
	"context"
	"fmt"

	pkgv1 "github.com/crossplane/crossplane/apis/v2/pkg/v1"
	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stillplane/stillplane/internal/watch"
	"github.com/stillplane/stillplane/internal/xfn"
)

// Functions calls each Function at the endpoint of its active revision.
type Functions struct {
	Cache   client.Reader
	Clients *xfn.Clients
	Hub     *watch.Hub
}

func functionTopic(name string) string { return "function/" + name }

// targetOf is the zero Target for a revision that is absent or not active.
func targetOf(r *pkgv1.FunctionRevision) xfn.Target {
	if r == nil || r.Spec.DesiredState != pkgv1.PackageRevisionActive {
		return xfn.Target{}
	}
	return xfn.Target{Name: r.Labels[pkgv1.LabelParentPackage], Package: r.Spec.Package, Endpoint: r.Status.Endpoint}
}

// Changed takes in a change to a FunctionRevision. Either state may be nil.
func (f *Functions) Changed(before, after *pkgv1.FunctionRevision) {
	was, is := targetOf(before), targetOf(after)
	if was == is {
		return
	}
	if was.Name != "" {
		f.Clients.Forget(was.Name)
		f.Hub.Publish(functionTopic(was.Name))
	}
	if is.Name != "" && is.Name != was.Name {
		f.Hub.Publish(functionTopic(is.Name))
	}
}

// Active returns a function's active revision, which is shared, or nil if it has
// none. It makes deps depend on the answer.
func (f *Functions) Active(ctx context.Context, deps *watch.Subscriber, name string) (*pkgv1.FunctionRevision, error) {
	deps.Follow(functionTopic(name))
	revisions := &pkgv1.FunctionRevisionList{}
	if err := f.Cache.List(ctx, revisions, client.MatchingLabels{pkgv1.LabelParentPackage: name}, client.UnsafeDisableDeepCopy); err != nil {
		return nil, fmt.Errorf("cannot list FunctionRevisions: %w", err)
	}
	var active *pkgv1.FunctionRevision
	for i := range revisions.Items {
		if r := &revisions.Items[i]; targetOf(r).Name != "" && (active == nil || r.Spec.Revision > active.Spec.Revision) {
			active = r
		}
	}
	return active, nil
}

// Call sends one request to a function's active revision, and makes deps depend on that.
func (f *Functions) Call(ctx context.Context, deps *watch.Subscriber, name string, req *fnv1.RunFunctionRequest) (*fnv1.RunFunctionResponse, error) {
	active, err := f.Active(ctx, deps, name)
	switch {
	case err != nil:
		return nil, err
	case active == nil:
		return nil, fmt.Errorf("function %q has no active FunctionRevision; install it, or correct the step's functionRef", name)
	case active.Status.Endpoint == "":
		return nil, fmt.Errorf("the active revision %q of function %q has no endpoint yet; check its conditions", active.Name, name)
	}
	return f.Clients.Call(ctx, targetOf(active), req)
}
