package e2e

import (
	"fmt"
	"testing"

	h "github.com/stillplane/stillplane/test/harness"
)

func TestOptionalCredentialsMayComeAndGo(t *testing.T) {
	w := parallel(t)
	fn := w.Function("fn", func(c *h.Call) {
		credentials := c.Req.GetCredentials()
		c.Status("value: '%d:%s'", len(credentials), credentials["db"].GetCredentialData().GetData()["user"])
	})
	w.Composition("main", w.xrs, fn.Step("render",
		fmt.Sprintf("credentials: [{name: db, source: Secret, resolvePolicy: Optional, secretRef: {namespace: %s, name: login}}]", w.ID)))
	w.start("app", "spec: {}")
	w.xrs.Expect("app", statusValue("0:"))
	w.AwaitEvent("app", "Normal", `optional credentials "db"`, `Secret "login"`)
	w.Still()

	w.Secrets().Create("login", "stringData: {user: me}")
	w.xrs.Await("app", statusValue("1:me"))
	w.Secrets().Delete("login")
	w.xrs.Await("app", h.Synced, statusValue("0:"))
}

func TestFieldsWithNoEffectAreReported(t *testing.T) {
	w := parallel(t)
	ignored := func(name string, texts ...string) {
		t.Helper()
		w.AwaitEvent(name, append(texts, "Warning", "IgnoredFields")...)
	}
	w.XRDs().Patch(w.xrs.CRDName(), "spec: {defaultCompositionRevisionSelector: {matchExpressions: [{key: a, operator: Exists}]}}")
	ignored(w.xrs.CRDName(), "matchExpressions")

	main := w.CompositionOf("main", w.xrs, `mode: Pipeline, pipeline: [%s], patchSets: [{name: a, patches: []}],
	  writeConnectionSecretsToNamespace: elsewhere, publishConnectionDetailsWithStoreConfigRef: {name: vault}`, w.Function("fn", w.one).Step("render"))
	ignored(main, "patchSets", "external secret stores")

	w.start("app", "spec: {crossplane: {compositionUpdatePolicy: Manual, compositionRevisionSelector: {matchLabels: {a: b}}}}")
	ignored("app", "writeConnectionSecretsToNamespace")
	ignored("app", "compositionRevisionSelector")
	w.Still()
	w.Must(same("warnings on the XRD", len(w.EventsWith(w.xrs.CRDName(), "IgnoredFields")), 1))
}
