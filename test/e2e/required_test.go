package e2e

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"

	h "github.com/stillplane/stillplane/test/harness"
)

// wakes asserts that change makes the function run for exactly the given XRs,
// each of which then has the status value that want gives it.
func (w world) wakes(fn *h.Function, want map[string]string, change func()) {
	w.T.Helper()
	before := fn.Calls()
	change()
	for xr, v := range want {
		w.xrs.Await(xr, statusValue(v))
	}
	w.Settle()
	after := fn.Calls()
	maps.DeleteFunc(after, func(xr string, n int) bool { return n == before[xr] })
	w.Must(same("the XRs that ran", slices.Sorted(maps.Keys(after)), slices.Sorted(maps.Keys(want))))
}

// dependents sets up XRs that each read something else, and report it in their
// status: an object by name, objects by label, credentials, or a composed
// resource's connection Secret.
func dependents(w world) (settings h.Kind, fn *h.Function) {
	w.T.Helper()
	settings = w.Own("Setting", h.Namespaced).Install()
	fn = w.Function("fn", func(c *h.Call) {
		var seen []string
		switch ref := c.XR.Str("spec.ref"); c.XR.Str("spec.value") {
		case "name":
			seen = field(c.Require("r", settings.ByName(ref)), "spec.value")
		case "label":
			seen = field(c.Require("r", settings.ByLabel("team", ref)), "spec.value")
		case "credentials":
			seen = []string{string(c.Req.GetCredentials()["login"].GetCredentialData().GetData()["key"])}
		case "connection":
			c.Put("w", w.widgets, "spec: {writeConnectionSecretToRef: {name: connection}}")
			seen = []string{string(c.Req.GetObserved().GetResources()["w"].GetConnectionDetails()["key"])}
		}
		c.Status("value: '<%s>'", strings.Join(seen, ","))
	})
	w.Secrets().Create("login", "stringData: {key: first}")
	plain := w.Composition("plain", w.xrs, fn.Step("read"))
	secret := w.Composition("secret", w.xrs, fn.Step("read", fmt.Sprintf("credentials: [{name: login, source: Secret, secretRef: {namespace: %s, name: login}}]", w.ID)))

	w.start("name-a", "spec: {value: name, ref: a, %s}", using(plain))
	w.start("name-b", "spec: {value: name, ref: b, %s}", using(plain))
	w.start("red", "spec: {value: label, ref: red, %s}", using(plain))
	w.start("blue", "spec: {value: label, ref: blue, %s}", using(plain))
	w.start("connection", "spec: {value: connection, %s}", using(plain))
	w.start("credentials", "spec: {value: credentials, %s}", using(secret))
	w.xrs.Expect("credentials", statusValue("<first>"))
	w.Settle()
	return settings, fn
}

func TestExactlyTheDependentXRsRunAgain(t *testing.T) {
	w := parallel(t)
	settings, fn := dependents(w)
	type values = map[string]string

	w.wakes(fn, values{"name-a": "<one>"}, func() { settings.Create("a", "spec: {value: one}") })
	w.wakes(fn, values{"name-a": "<two>"}, func() { settings.Patch("a", "spec: {value: two}") })
	w.wakes(fn, values{"name-a": "<>"}, func() { settings.Delete("a") })

	w.wakes(fn, values{"red": "<one>"}, func() { settings.Create("c", "{metadata: {labels: {team: red}}, spec: {value: one}}") })
	w.wakes(fn, values{"red": "<two>"}, func() { settings.Patch("c", "spec: {value: two}") })
	w.wakes(fn, values{"red": "<>", "blue": "<two>"}, func() { settings.Patch("c", "metadata: {labels: {team: blue}}") })
	w.wakes(fn, values{"blue": "<>"}, func() { settings.Delete("c") })

	w.wakes(fn, values{"credentials": "<second>"}, func() { w.Secrets().Patch("login", "stringData: {key: second}") })
	w.wakes(fn, values{"connection": "<first>"}, func() { w.Secrets().Create("connection", "stringData: {key: first}") })
	w.wakes(fn, values{"connection": "<second>"}, func() { w.Secrets().Patch("connection", "stringData: {key: second}") })

	w.wakes(fn, values{}, func() {
		settings.Create("unrelated", "metadata: {labels: {team: green}}")
		w.Secrets().Create("unrelated", "")
		w.Namespace(w.Name("other"))
		settings.In(w.Name("other")).Create("a", "metadata: {labels: {team: red}}")
	})
}

func TestDependenciesSurviveARestart(t *testing.T) {
	w := alone(t)
	settings, fn := dependents(w)
	calls := fn.Calls()

	w.Must(w.Core().Kill())
	settings.Create("b", "spec: {value: meanwhile}")
	w.RestartCore()
	w.xrs.Await("name-b", statusValue("<meanwhile>"))
	for xr, n := range calls {
		fn.AwaitCalls(xr, n+1)
	}
	w.Settle()

	w.wakes(fn, map[string]string{"name-a": "<one>", "red": "<one>", "credentials": "<second>", "connection": "<first>"}, func() {
		settings.Create("a", "{metadata: {labels: {team: red}}, spec: {value: one}}")
		w.Secrets().Patch("login", "stringData: {key: second}")
		w.Secrets().Create("connection", "stringData: {key: first}")
	})
}

func TestRequiredResourcesKeepTheirOrder(t *testing.T) {
	w := alone(t)
	var want []string
	for i := range 20 {
		name := fmt.Sprintf("item-%02d", i*7%20)
		w.ConfigMaps().Create(name, "metadata: {labels: {team: red}}")
		want = append(want, name)
	}
	fn := w.pipeline(func(c *h.Call) {
		names := field(c.Require("all", w.ConfigMaps().ByLabel("team", "red")), "metadata.name")
		if !slices.IsSorted(names) {
			t.Errorf("call %d got %v", c.N, names)
		}
		c.Status("names: %s", h.JSON(names))
	})
	w.start("app", "spec: {}")
	w.xrs.Expect("app", h.Has("status.names", sorted(want)))

	m, calls := w.Settle(), fn.Calls()["app"]
	w.RestartCore()
	fn.AwaitCalls("app", calls+1)
	w.Still()
	w.AtMost(0, m.Writes())
}

func TestRequirementsInTheCompositionArriveWithTheFirstCall(t *testing.T) {
	w := parallel(t)
	w.ConfigMaps().Create("settings", "data: {size: small}")
	fn := w.Function("fn", func(c *h.Call) {
		got := c.Required("settings")
		schema := h.Object(c.Req.GetRequiredSchemas()["widget"].GetOpenapiV3().AsMap())
		if len(got) != 1 || schema.Str("properties.spec.properties.size.type") != "integer" {
			t.Errorf("call %d has the resources %v and the schema %.200s", c.N, got, h.JSON(schema))
			return
		}
		c.Status("value: %s", got[0].Str("data.size"))
	})
	w.Composition("main", w.xrs, fn.Step("read", fmt.Sprintf(`requirements: {
	  requiredResources: [{requirementName: settings, apiVersion: v1, kind: ConfigMap, namespace: %s, name: settings}],
	  requiredSchemas: [{requirementName: widget, apiVersion: %s, kind: Widget}]}`, w.ID, w.widgets.APIVersion)))
	w.start("app", "spec: {}")
	w.xrs.Expect("app", statusValue("small"))

	w.ConfigMaps().Patch("settings", "data: {size: large}")
	w.xrs.Await("app", statusValue("large"))
}

func TestRequiredSchemaFollowsItsCRD(t *testing.T) {
	w := parallel(t)
	later := w.Own("Later", h.Namespaced)
	w.pipeline(func(c *h.Call) {
		c.Rsp.Requirements = &fnv1.Requirements{Schemas: map[string]*fnv1.SchemaSelector{"s": {ApiVersion: later.APIVersion, Kind: later.Kind}}}
		if schema, answered := c.Req.GetRequiredSchemas()["s"]; answered {
			c.Status("value: '<%s>'", h.Object(schema.GetOpenapiV3().AsMap()).Str("properties.spec.properties.size.type"))
		}
	})
	w.start("app", "spec: {}")
	w.xrs.Expect("app", statusValue("<>"))

	later.Install()
	w.xrs.Await("app", statusValue("<integer>"))

	w.CRDs().Patch(later.CRDName(), "spec: {versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: %s}}]}",
		strings.Replace(h.WidgetSchema, "type: integer", "type: number", 1))
	w.xrs.Await("app", statusValue("<number>"))
}

//nolint:staticcheck // Functions built on older SDKs know only the deprecated field.
func TestExtraResourcesAreAnsweredUnderTheirOldName(t *testing.T) {
	w := parallel(t)
	w.ConfigMaps().Create("settings", "")
	w.pipeline(func(c *h.Call) {
		c.Rsp.Requirements = &fnv1.Requirements{ExtraResources: map[string]*fnv1.ResourceSelector{"old": w.ConfigMaps().ByName("settings")}}
		c.Status("step: %d", len(c.Req.GetExtraResources()["old"].GetItems()))
	})
	w.start("app", "spec: {}")
	w.xrs.Expect("app", h.Has("status.step", 1))
}

func TestRequirementsThatNeverSettleAreAnError(t *testing.T) {
	w := parallel(t)
	w.pipeline(func(c *h.Call) { c.Require("r", w.ConfigMaps().ByName(fmt.Sprint("try-", c.N))) })
	w.xrs.Create("app", "spec: {}")
	w.xrs.Await("app", failing("render", "requirements", "stabilize"))
}

func TestEnvironmentConfigIsARequiredResource(t *testing.T) {
	w := parallel(t)
	configs, name := w.Kind("apiextensions.crossplane.io/v1beta1", "EnvironmentConfig").In(""), w.Name("env")
	configs.Temporary(name, "data: {size: small}")
	w.pipeline(func(c *h.Call) {
		c.Status("value: '%s'", field(c.Require("env", configs.ByName(name)), "data.size"))
	})
	w.xrs.Create("app", "spec: {}")
	w.xrs.Await("app", h.Synced, statusValue("[small]"))

	configs.Patch(name, "data: {size: large}")
	w.xrs.Await("app", statusValue("[large]"))
	w.Still()
}
