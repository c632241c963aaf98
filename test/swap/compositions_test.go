package swap

import (
	"fmt"
	"strings"

	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"

	h "github.com/stillplane/stillplane/test/harness"
)

const password = "open sesame"

func (co *cohort) composition(xrs h.Kind) string { return co.named(strings.ToLower(xrs.Kind)) }

// define creates the XRDs, their first Compositions, and the Secret that those read.
func (co *cohort) define() {
	co.local("v1", "Secret").Create("cloud", "stringData: {password: %s}", password)
	for i, xrs := range co.xrs {
		xrds, rest := co.XRDs().Version("v2"), fmt.Sprintf("scope: %s, versions: [%s]", []string{"", h.Cluster, h.Namespaced}[i], h.XRVersion("v1", true, h.XRSchema))
		if i == 0 {
			xrds, rest = co.XRDs(), fmt.Sprintf("claimNames: {kind: %s, plural: %s}, connectionSecretKeys: [value, password], versions: [%s, %s], %s",
				co.claims.Kind, co.claims.Plural, h.XRVersion("v1", true, h.XRSchema), h.XRVersion("v2", false, h.XRSchema), co.Conversion())
		}
		xrds.Create(xrs.CRDName(), "spec: {group: %s, names: {kind: %s, plural: %s}, defaultCompositionRef: {name: %s}, %s}", co.group, xrs.Kind, xrs.Plural, co.composition(xrs), rest)
	}
	co.applyCompositions()
	for _, xrs := range co.xrs {
		co.XRDs().Await(xrs.CRDName(), h.Cond("Established", "True"))
	}
	co.XRDs().Await(co.xrs[0].CRDName(), h.Cond("Offered", "True"))
}

func (co *cohort) editCompositions() {
	co.edition++
	co.applyCompositions()
}

func (co *cohort) applyCompositions() {
	apply := func(name string, xrs h.Kind, fields string) {
		if xrs == co.xrs[0] {
			fields += ", writeConnectionSecretsToNamespace: " + co.name
		}
		co.Compositions().Apply(name, "{metadata: {labels: {team: a}, annotations: {note: b}}, spec: {compositeTypeRef: {apiVersion: %s, kind: %s}, %s}}", xrs.APIVersion, xrs.Kind, fields)
	}
	step := co.function.Step("only", h.Input("edition: %d", co.edition), fmt.Sprintf("credentials: [{name: cloud, source: Secret, secretRef: {namespace: %s, name: cloud}}]", co.name))
	for _, xrs := range co.xrs {
		apply(co.composition(xrs), xrs, "mode: Pipeline, pipeline: ["+step+"]")
	}
	if co.v1 {
		apply(co.named("templates"), co.xrs[0], co.templates())
	}
}

// templates leaves the mode, and much else, to the CRD's defaults.
func (co *cohort) templates() string {
	return fmt.Sprintf(`patchSets: [{name: value, patches: [{fromFieldPath: spec.value}, {fromFieldPath: spec.value, toFieldPath: "spec.tags[1]"}]}],
	  resources: [
	    {name: main, %s,
	     patches: [{type: PatchSet, patchSetName: value}, {type: ToCompositeFieldPath, fromFieldPath: spec.value, toFieldPath: status.value}],
	     connectionDetails: [{name: value, fromFieldPath: spec.value}, {fromConnectionSecretKey: password}]},
	    {name: other, %s,
	     patches: [
	       {fromFieldPath: spec.value, transforms: [{type: match, match: {patterns: [{literal: v0, result: first}], fallbackTo: Input}}, {type: string, string: {fmt: "other-%%s"}}]},
	       {fromFieldPath: metadata.labels, toFieldPath: spec.marks, policy: {mergeOptions: {keepMapValues: true}}}],
	     readinessChecks: [{type: NonEmpty, fieldPath: spec.region}]}]`,
		co.buckets.Base("spec: {edition: %d, tags: [z, x, a], rules: [{port: 80}], writeConnectionSecretToRef: {name: cloud, namespace: %s}}", co.edition, co.name),
		co.buckets.Base("spec: {marks: {mine: x}}"))
}

// compose is the cohort's function. Each new value adds and removes a map's key,
// a list's item and a whole resource.
func (co *cohort) compose(c *h.Call) {
	value, namespace := c.XR.Str("spec.value"), c.XR.Str("metadata.namespace")
	if value == "" {
		return // A spare.
	}
	legacy, buckets := c.XR.Str("kind") == co.xrs[0].Kind, co.bucketsOf(namespace)
	c.Status("value: %s", value)
	c.Condition("Configured", fnv1.Status_STATUS_CONDITION_TRUE, "Done", "for "+value)
	c.Compose("main", buckets, `{metadata: {labels: {role: main}}, spec: {value: %s, edition: %d, tags: [z, %[1]s, a], rules: [{port: 80}], marks: {%[1]s: x}}}`, value, c.Input.Int("edition"))
	c.Compose("extra-"+value, buckets, "spec: {value: a}")
	if c.XR.Str("spec.ref") == "nested" {
		c.Compose("nested", co.Kind(c.XR.Str("apiVersion"), c.XR.Str("kind")), "spec: {value: %s}", value)
	}

	usages := co.usages()
	switch {
	case namespace != "":
		usages = co.Kind("protection.crossplane.io/v1beta1", "Usage")
	case !legacy:
		usages = co.Kind("protection.crossplane.io/v1beta1", "ClusterUsage")
	}
	c.Compose("usage", usages, `spec: {of: {apiVersion: %s, kind: %s, resourceSelector: {matchControllerRef: true, matchLabels: {role: main}}},
	  by: {apiVersion: %[1]s, kind: %[2]s, resourceSelector: {matchControllerRef: true, matchLabels: {role: user}}}}`, buckets.APIVersion, buckets.Kind)
	c.Compose("user", buckets, "{metadata: {labels: {role: user}}, spec: {value: b}}")

	if legacy {
		c.Rsp.Desired.Composite.ConnectionDetails = map[string][]byte{
			"value": []byte(value), "password": c.Req.GetCredentials()["cloud"].GetCredentialData().GetData()["password"], "unlisted": []byte("x"),
		}
		return
	}
	c.Compose("secret", co.Secrets(), "{metadata: {namespace: %s}, stringData: {value: %s}}", co.name, value).Ready = fnv1.Ready_READY_TRUE
	c.Compose("deployment", co.Kind("apps/v1", "Deployment"), `{metadata: {namespace: %s}, spec: {selector: {matchLabels: {app: a}}, template: {metadata: {labels: {app: a}}, spec: {containers: [
	  {name: app, image: registry.invalid/app, args: [b, a], env: [{name: %s, value: x}], ports: [{containerPort: 80}], resources: {limits: {cpu: "0.5"}}}]}}}}`,
		co.name, strings.ToUpper(value)).Ready = fnv1.Ready_READY_TRUE
}
