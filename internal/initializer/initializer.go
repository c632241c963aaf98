// Package initializer prepares a cluster for core: certificates, CRDs and
// default objects. Every step writes only what differs and tolerates another
// pod running it at the same time.
package initializer

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"time"

	"github.com/go-logr/logr"
	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/discovery"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// patience is how long one step is retried.
const patience = 2 * time.Minute

// An Initializer says what to install, and where.
type Initializer struct {
	// Client must be uncached.
	Client    client.Client
	Discovery *discovery.DiscoveryClient
	Log       logr.Logger

	// Namespace holds the Secrets, of which an unnamed one is skipped.
	Namespace  string
	CASecret   string
	ServerCert Certificate
	ClientCert Certificate

	// Webhook, if set, serves the Usage webhook with ServerCert.
	Webhook *WebhookServer

	// CRDs has the CRDs' YAML files at its root.
	CRDs fs.FS
	// Release is the semantic version of the binary that the CRDs came with.
	Release string

	// Activations fill the default ManagedResourceActivationPolicy.
	Activations []string
	// Packages are installed, or moved to the given version.
	Packages []Package
}

// Run returns once core can start.
func (i *Initializer) Run(ctx context.Context) error {
	crds, err := readCRDs(i.CRDs)
	if err != nil {
		return err
	}
	if err := i.retry(ctx, "issue certificates", i.issueCertificates); err != nil {
		return err
	}
	if err := i.retry(ctx, "remove Crossplane v1's webhooks", i.removeOldWebhooks); err != nil {
		return err
	}

	installs, installCtx := errgroup.WithContext(ctx)
	installs.SetLimit(8)
	for _, crd := range crds {
		installs.Go(func() error {
			return i.retry(installCtx, "install CRD "+crd.Name, func(ctx context.Context) error { return i.installCRD(ctx, crd) })
		})
	}
	if err := installs.Wait(); err != nil {
		return err
	}

	// In parallel, as the API server delays each create of a young CRD's kind.
	rest, ctx := errgroup.WithContext(ctx)
	for _, o := range i.defaultObjects() {
		rest.Go(func() error {
			return i.retry(ctx, "create "+describe(o), func(ctx context.Context) error { return i.createIfAbsent(ctx, o) })
		})
	}
	rest.Go(func() error { return i.retry(ctx, "install the Usage webhook", i.installWebhook) })
	rest.Go(func() error { return i.retry(ctx, "renew functions' certificates", i.renewFunctionCertificates) })
	for _, p := range i.Packages {
		rest.Go(func() error {
			return i.retry(ctx, "install "+p.Reference, func(ctx context.Context) error { return i.installPackage(ctx, p) })
		})
	}
	return rest.Wait()
}

// errNotYet marks a state that the API server is still working towards.
var errNotYet = errors.New("still waiting")

// retry runs step until it succeeds, fails for good, or patience runs out.
func (i *Initializer) retry(ctx context.Context, what string, step func(context.Context) error) error {
	deadline := time.Now().Add(patience)
	for delay := 20 * time.Millisecond; ; delay = min(2*delay, 5*time.Second) {
		err := step(ctx)
		if err == nil {
			return nil
		}
		if !transient(err) || time.Now().After(deadline) {
			return fmt.Errorf("cannot %s: %w", what, err)
		}
		if delay > time.Second {
			i.Log.Info("Retrying", "step", what, "error", err.Error())
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("cannot %s: %w", what, errors.Join(ctx.Err(), err))
		case <-time.After(delay):
		}
	}
}

func transient(err error) bool {
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok && apierrors.IsNotFound(err) {
		// A new kind is not found for a moment, but nobody is creating our namespace.
		details := status.Status().Details
		return details == nil || details.Kind != "namespaces"
	}
	_, network := errors.AsType[*net.OpError](err)
	return network || utilnet.IsProbableEOF(err) || utilnet.IsTimeout(err) || utilnet.IsHTTP2ConnectionLost(err) ||
		errors.Is(err, errNotYet) || meta.IsNoMatchError(err) ||
		apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsResourceExpired(err) ||
		apierrors.IsTimeout(err) || apierrors.IsServerTimeout(err) || apierrors.IsTooManyRequests(err) ||
		apierrors.IsInternalError(err) || apierrors.IsServiceUnavailable(err) || apierrors.IsUnexpectedServerError(err)
}
