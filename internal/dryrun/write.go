package dryrun

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/yaml"
)

// single answers a request for one object.
func (c *call) single() (o object, err error) {
	var sent object
	if len(c.body) > 0 {
		if sent, err = c.decodeBody(); err != nil {
			return nil, err
		}
	}
	if c.req.Method == http.MethodPost {
		c.name = cmp.Or(view(sent).GetName(), view(sent).GetGenerateName()+rand.String(5))
		view(sent).SetName(c.name)
	}
	if c.name == "" {
		return nil, c.unsupported()
	}
	turn := c.String()
	c.objects.LockKey(turn)
	defer func() { err = errors.Join(err, c.objects.UnlockKey(turn)) }()

	o, err = c.current()
	switch method := c.req.Method; {
	case err != nil:
	case o == nil && method != http.MethodPost && (!c.applies() || c.subresource != ""):
		err = apierrors.NewNotFound(c.resource, c.name)
	case o != nil && method == http.MethodPost:
		err = apierrors.NewAlreadyExists(c.resource, c.name)
	case method == http.MethodDelete:
		err = c.remove(o, sent)
	case method != http.MethodGet:
		o, err = c.write(o, sent)
	}
	if err != nil {
		return nil, err
	}
	return c.shape(o), nil
}

func (c *call) patchType() types.PatchType {
	return types.PatchType(c.req.Header.Get("Content-Type"))
}

func (c *call) applies() bool {
	return c.req.Method == http.MethodPatch && c.patchType() == types.ApplyPatchType
}

func (c *call) decodeBody() (object, error) {
	if c.req.Method == http.MethodPatch && !c.applies() && c.patchType() != types.MergePatchType {
		return nil, c.unsupported()
	}
	if o, err := decode(c.body); err == nil {
		return o, nil
	}
	// An apply may be YAML.
	data, err := yaml.YAMLToJSON(c.body)
	if err != nil {
		return nil, c.unsupported()
	}
	return decode(data)
}

// check holds the object, which may be nil, to a request's preconditions.
func (c *call) check(o object, preconditions any) error {
	want, _ := preconditions.(object)
	have, _ := o["metadata"].(object)
	fields := []string{"uid", "resourceVersion"}
	if o == nil {
		fields = fields[:1] // An apply creates the object whatever version it names.
	}
	for _, field := range fields {
		if v, _ := want[field].(string); v != "" && v != have[field] {
			return apierrors.NewConflict(c.resource, c.name, errors.New("the object has been modified"))
		}
	}
	return nil
}

func (c *call) remove(o, options object) error {
	if err := c.check(o, options["preconditions"]); err != nil || view(o).GetDeletionTimestamp() != nil {
		return err
	}
	was := runtime.DeepCopyJSON(o)
	view(o).SetDeletionTimestamp(new(metav1.Now()))
	return c.world.put(c.key, was, o, len(view(o).GetFinalizers()) == 0)
}

// write creates or changes an object, which is now as given.
func (c *call) write(now, sent object) (object, error) {
	if err := c.check(now, sent["metadata"]); err != nil {
		return nil, err
	}
	next := predict(now, sent, c.req.Method == http.MethodPatch, c.applies(), c.subresource != "")
	before, after, err := c.rehearse(now, sent)
	switch {
	case after != nil:
		next = correct(now, next, before, after, c.core.has(c.resource))
	case err != nil && !c.premature(err):
		c.refused(cmp.Or(view(now).GetKind(), view(sent).GetKind()), err)
		return nil, err
	case now == nil:
		view(next).SetUID(uuid.NewUUID())
		view(next).SetCreationTimestamp(metav1.Now())
		fallthrough
	case !equal(now["spec"], next["spec"]):
		view(next).SetGeneration(view(now).GetGeneration() + 1)
	}
	if now != nil && len(changes(now, next)) == 0 {
		return now, nil
	}
	return next, c.world.put(c.key, now, next, view(next).GetDeletionTimestamp() != nil && len(view(next).GetFinalizers()) == 0)
}

// rehearse has the API server try a write, and returns the stored object from
// before and after. Neither is there for an object that only the dry run has.
func (c *call) rehearse(now, sent object) (before, after object, err error) {
	// Whoever else writes the object must not get between the read and the write.
	err = retry.RetryOnConflict(retry.DefaultRetry, func() error {
		if before, err = c.stored(); err != nil || view(before).GetUID() != view(now).GetUID() {
			return err
		}
		body := view(runtime.DeepCopyJSON(sent))
		body.SetResourceVersion(view(before).GetResourceVersion())
		data, err := json.Marshal(body.Object)
		if err != nil {
			return fmt.Errorf("cannot encode %s: %w", c.key, err)
		}
		after, err = c.ask(c.req.Method, c.req.URL.Path, c.req.URL.Query(), data, runtime.ContentTypeJSON)
		return err
	})
	return before, after, err
}

var (
	crds       = schema.GroupResource{Group: "apiextensions.k8s.io", Resource: "customresourcedefinitions"}
	undeclared = regexp.MustCompile(`\.(\S+): field not declared in schema`)
)

// premature reports whether a refusal would not stand, since the kind's CRD
// would have been replaced by then.
func (c *call) premature(err error) bool {
	if c.core.has(c.resource) {
		return apierrors.IsNotFound(err) || apierrors.IsInvalid(err) || undeclared.MatchString(err.Error())
	}
	field, s := undeclared.FindStringSubmatch(err.Error()), c.world.get(key{resource: crds, name: c.resource.String()})
	if field == nil || s == nil {
		return false
	}
	crd, err := decode(s.body)
	return err == nil && declares(crd, c.version, strings.Split(field[1], "."))
}

func declares(crd object, version string, field []string) bool {
	versions, _ := child(crd, "spec")["versions"].([]any)
	at := child(child(byKey(versions, "name")[version], "schema"), "openAPIV3Schema")
	for _, name := range field {
		at = child(child(at, "properties"), name)
	}
	return at != nil
}

// refused leaves out the API server's message, which can quote a Secret. The
// controller reports it, redacted, in a condition.
func (c *call) refused(kind string, err error) {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	if !ok {
		if c.req.Context().Err() == nil {
			c.world.fail("write "+c.String(), err.Error())
		}
		return
	}
	why := cmp.Or(string(status.ErrStatus.Reason), http.StatusText(int(status.ErrStatus.Code)))
	if details := status.ErrStatus.Details; details != nil {
		for _, cause := range details.Causes {
			why += " " + cause.Field
		}
	}
	c.world.note(fmt.Sprintf("%s: the API server would refuse a write: %s", title(c.key, kind), why))
}

// event keeps a warning for the report, and tells the sender that all is well.
func (c *call) event() (object, error) {
	var e corev1.Event
	if json.Unmarshal(c.body, &e) == nil && e.Type == corev1.EventTypeWarning {
		about := e.InvolvedObject
		k := key{resource: schema.GroupResource{Group: about.GroupVersionKind().Group}, namespace: about.Namespace, name: about.Name}
		c.world.note(title(k, about.Kind) + ": " + e.Message)
	}
	return c.shape(object{"kind": "Event"}), nil
}
