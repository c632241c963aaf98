package packages

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"

	h "github.com/stillplane/stillplane/test/harness"
)

func compress(text string) []byte {
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	_, _ = io.WriteString(w, text) // A buffer cannot fail.
	_ = w.Close()
	return b.Bytes()
}

func TestABadUpgradeLeavesTheRunningRevisionAlone(t *testing.T) {
	w := parallel(t)
	buckets, about := w.kind("Bucket"), w.about("Provider")
	good := w.Push("provider:v1.0.0", about, crd(buckets))
	name, rev := w.install(w.providers, "p", good)
	w.install(w.configurations, "user", w.Push("user:v1.0.0", w.about("Configuration", w.needs("Provider", "provider", "*"))))
	w.install(w.providers, "rival", w.Push("rival:v1.0.0", about, crd(w.kind("Queue"))))
	bucketCRD, deployment := w.served(buckets), w.deployments.Get(rev)

	var huge bytes.Buffer
	w.Must(tar.NewWriter(&huge).WriteHeader(&tar.Header{Name: "package.yaml", Size: 201 << 20}))
	// Other content, served in place of a layer.
	honest, forged := w.Layer("package.yaml", []byte(about+"\n"+release("a"))), w.Layer("package.yaml", []byte(about+"\n"+release("b")))
	layer, err := honest.Digest()
	w.Must(err)
	w.Fail(func(rw http.ResponseWriter, req *http.Request) bool {
		switch path.Base(req.URL.Path) {
		case "down":
			return down(rw, req)
		case "refused":
			http.Error(rw, `{"errors": [{"code": "DENIED", "message": "not for you"}]}`, http.StatusForbidden)
		case layer.String():
			stream, _ := forged.Compressed() // It is in memory.
			rw.(http.Flusher).Flush()
			_, _ = io.Copy(rw, stream)
		default:
			return false
		}
		return true
	})

	for _, bad := range []struct{ image, says string }{
		{w.Push("provider:down", about, release("down")), "closed for repairs"},
		{w.Push("provider:refused", about, release("refused")), "not for you"},
		{w.Prefix + "provider:absent", "MANIFEST_UNKNOWN"},
		{w.PushImage("provider:forged", w.Image(honest)), "is damaged"},
		{w.PushImage("provider:empty", w.Image(w.Layer("README", []byte(w.ID)))), "has no package.yaml"},
		{w.PushImage("provider:huge", w.Image(w.RawLayer(huge.Bytes()))), "larger than 200 MiB"},
		{w.Push("provider:yaml", about, "a: [b"), "document 2"},
		{w.Push("provider:pod", about, "{apiVersion: v1, kind: Pod, metadata: {name: a}}"), `kind "Pod"`},
		{w.Push("provider:bare", crd(buckets)), "no metadata object"},
		{w.Push("provider:kind", w.about("Function")), "a Function, not a Provider"},
		{w.Push("provider:future", w.about("Provider", "crossplane: {version: '>=v9.0.0'}")), "incompatible Crossplane version"},
		{w.Push("provider:cycle", w.about("Provider", w.needs("Configuration", "user", "*"))), "dependency cycle"},
		{w.Push("provider:invalid", about, crdWith(w.kind("ProviderConfig"), "versions: []")), "must have exactly one version marked as storage"},
		{w.Push("provider:taken", about, crd(w.kind("Queue"))), "controlled by ProviderRevision"},
	} {
		w.providers.Patch(name, "spec: {package: %q}", bad.image)
		w.providers.Await(name, h.Cond("Installed", "False", "UnpackingPackage", bad.says, rev+" stays active"), h.Has("status.currentRevision", rev))
	}
	w.AwaitEvent(name, "Warning", "UnpackPackage", "closed for repairs")

	w.revisions(w.providers).Expect(rev, h.Has("metadata.generation", 1), h.Cond("RevisionHealthy", "True"))
	w.deployments.Expect(rev, untouched(deployment))
	w.served(buckets, untouched(bucketCRD))
	if back := w.move(w.providers, name, good); back != rev {
		t.Errorf("the package went back to %s, want %s", back, rev)
	}
	w.still()
}

func TestASilentRegistryDelaysNobodyElse(t *testing.T) {
	w := parallel(t)
	w.Fail(func(_ http.ResponseWriter, req *http.Request) bool {
		if !strings.Contains(req.URL.Path, "/slow/") {
			return false
		}
		<-req.Context().Done()
		return true
	})
	slow := w.submit(w.configurations, "slow", w.Push("slow:v1.0.0", w.about("Configuration"), release("slow")))
	w.install(w.configurations, "quick", w.Push("quick:v1.0.0", w.about("Configuration")))
	w.configurations.Await(slow, h.Cond("Installed", "False", "sent nothing for 30s"))
}

func TestAFailingPackageBacksOff(t *testing.T) {
	w := parallel(t)
	name := w.submit(w.functions, "f", w.Prefix+"absent:v1.0.0")
	w.functions.Await(name, h.Cond("Installed", "False", "cannot unpack package"), h.Cond("Healthy", "False"))
	w.Settle() // It could not, if the pauses did not grow.
	w.Push("absent:v1.0.0", w.about("Function"))
	w.functions.Await(name, healthy)
	if events := w.EventsWith(name, "Warning"); len(events) != 1 || events[0].Int("count") != 1 {
		t.Errorf("want one warning, have %s", h.JSON(events))
	}
}

func TestConstraintsCanBeIgnored(t *testing.T) {
	w := parallel(t)
	name := w.submit(w.configurations, "c", w.Push("c:v1.0.0", w.about("Configuration", "crossplane: {version: '<v2.0.0'}")))
	w.configurations.Await(name, h.Cond("Healthy", "False", "incompatible Crossplane version", "v2.5.0+stillplane."))
	w.still()
	w.configurations.Patch(name, "spec: {ignoreCrossplaneConstraints: true}")
	w.configurations.Await(name, healthy)
}

func TestNothingIsWrittenIfOneObjectIsInvalid(t *testing.T) {
	w := parallel(t)
	buckets := w.kind("Bucket")
	name := w.submit(w.providers, "p", w.Push("provider:v1.0.0", w.about("Provider"), crd(buckets), crdWith(w.kind("ProviderConfig"), "versions: []")))
	rev := w.providers.Await(name, h.Cond("Healthy", "False", "cannot establish control of object", "providerconfigs")).Str("status.currentRevision")
	if w.mrds.Get(buckets.CRDName()) != nil || w.deployments.Get(rev) != nil {
		t.Error("part of the package was installed")
	}
}

func TestARestartNeedsNoRegistryAndNoCache(t *testing.T) {
	w := alone(t)
	buckets := w.kind("Bucket")
	w.install(w.functions, "fn", w.Push("fn:v1.0.0", w.about("Function")))
	provider, rev := w.install(w.providers, "p", w.Push("provider:v1.0.0", w.about("Provider"), crd(buckets), crd(w.kind("ProviderConfig")), w.validator()))
	w.install(w.configurations, "c", w.Push("c:v1.0.0", w.platform("one")[0], w.platform("one")[2]))
	w.mrds.Await(buckets.CRDName(), h.Cond("Established", "True"))

	// A file stands where the cache should be, which not even root can write to.
	cache := filepath.Join(t.TempDir(), "cache")
	w.Must(os.WriteFile(cache, nil, 0o400))
	meter, requests := w.Settle(), w.Requests.Load()
	w.Fail(down)
	w.RestartCore("--xpkg-cache-dir=" + cache)
	w.Eventually(func() error {
		if len(meter.Requests().Named(buckets.CRDName())) == 0 {
			return errors.New("core has not looked at the provider's objects")
		}
		return nil
	})
	w.still()
	w.AtMost(0, meter.Writes())
	if n := w.Requests.Load() - requests; n > 0 {
		t.Errorf("the restart took %d registry requests", n)
	}

	// A repair does need the content.
	w.webhookConfigurations().Delete("crossplane-provider-" + provider)
	w.providers.Await(provider, h.Cond("Synced", "False", "closed for repairs"), healthy)
	w.deployments.Delete(rev)
	w.deployments.Await(rev)
	w.Fail(nil)
	w.webhookConfigurations().Await("crossplane-provider-" + provider)
	w.providers.Await(provider, healthy, h.Cond("Cached", "False", "cannot write to the package cache", cache))
}
