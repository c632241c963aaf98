package packages

import (
	"testing"

	h "github.com/stillplane/stillplane/test/harness"
)

// dependency returns the name that core gives the package of a repository, and
// has that deleted when the test ends.
func (w *world) dependency(k h.Kind, repository string, dependants ...string) string {
	w.T.Cleanup(func() {
		for _, name := range dependants {
			w.configurations.Delete(w.Name(name))
		}
		k.Delete(w.Name(repository))
	})
	return w.Name(repository)
}

func TestABadDependencyAffectsOnlyItsDependants(t *testing.T) {
	w := parallel(t)
	configuration := func(name string, fields ...string) string {
		return w.Push(name+":v1.0.0", w.about("Configuration", fields...), release(name))
	}
	configuration("egg", w.needs("Configuration", "hen", "*"))
	configuration("old")
	configuration("middle", "dependsOn: [{function: '"+w.Prefix+"leaf', version: '"+w.Digest(w.Push("leaf:latest", w.about("Function")))+"'}]")
	egg, middle, leaf := w.dependency(w.configurations, "egg", "hen"), w.dependency(w.configurations, "middle", "top"), w.dependency(w.functions, "leaf", "top", "middle")

	hen := w.submit(w.configurations, "hen", configuration("hen", w.needs("Configuration", "egg", "*")))
	picky := w.submit(w.configurations, "picky", configuration("picky", w.needs("Configuration", "old", ">=v2.0.0")))
	w.configurations.Await(hen, h.Cond("Healthy", "False", "cannot resolve package dependencies", "dependency cycle"))
	w.configurations.Await(egg, h.Cond("Healthy", "False", "dependency cycle"))
	w.configurations.Await(picky, h.Cond("Healthy", "False", "missing dependencies:", "old"))
	w.locks.Await("lock", h.Cond("Resolved", "False", "dependency cycle", "no tag meets"), h.Has("metadata.finalizers", []string{"lock.pkg.crossplane.io"}))

	_, top := w.install(w.configurations, "top", configuration("top", w.needs("Configuration", "middle", "*")))
	w.revisions(w.configurations).Expect(top, h.Has("status.foundDependencies", 2))
	w.configurations.Await(middle, healthy)
	w.functions.Await(leaf, healthy, h.Has("spec.package", w.Prefix+"leaf@"+w.Digest(w.Prefix+"leaf:latest")))

	twin := w.submit(w.configurations, "twin", w.Prefix+"top:v1.0.0")
	w.configurations.Await(twin, h.Cond("Healthy", "False", "already installed, by revision "+top))
	w.configurations.Patch(twin, "spec: {skipDependencyResolution: true}")
	w.configurations.Await(twin, healthy)

	// By default, a dependency at the wrong version stays there.
	w.install(w.configurations, "by-hand", w.Prefix+"old:v1.0.0")
	w.configurations.Await(picky, h.Cond("Healthy", "False", "incompatible dependencies:", "v1.0.0"))
	w.configurations.Expect(w.Name("top"), healthy)
}

func TestDependenciesMoveBehindTheirFlags(t *testing.T) {
	w := alone(t)
	for _, tag := range []string{"v1.0.0", "v1.1.0", "v2.0.0", "v2.1.0", "v3.0.0"} {
		w.Push("fn:"+tag, w.about("Function"), release(tag))
	}
	fn, _ := w.install(w.functions, "by-hand", w.Prefix+"fn:v1.0.0")
	w.RestartCore("--enable-dependency-version-upgrades")
	name, _ := w.install(w.configurations, "c", w.Push("c:v1.0.0", w.about("Configuration", w.needs("Function", "fn", ">=v2.0.0"))))
	w.functions.Await(fn, healthy, h.Has("spec.package", w.Prefix+"fn:v2.0.0"))

	w.configurations.Patch(name, "spec: {package: %q}", w.Push("c:v2.0.0", w.about("Configuration", w.needs("Function", "fn", "<v2.0.0"))))
	w.locks.Await("lock", h.Cond("Resolved", "False", "--enable-dependency-version-downgrades"))
	w.RestartCore("--enable-dependency-version-downgrades")
	w.functions.Await(fn, h.Has("spec.package", w.Prefix+"fn:v1.1.0"), healthy)
	w.configurations.Await(name, healthy)
	w.locks.Await("lock", h.Cond("Resolved", "True"))
}
