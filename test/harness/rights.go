package harness

import (
	"context"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// ChartRules are no more than Crossplane v2's chart grants core, so that a test
// fails if core comes to need more.
func ChartRules() []rbacv1.PolicyRule {
	all := []string{"*"}
	crud := []string{"get", "list", "watch", "create", "update", "patch", "delete"}
	return []rbacv1.PolicyRule{
		{APIGroups: []string{"apiextensions.crossplane.io", "pkg.crossplane.io", "ops.crossplane.io", "protection.crossplane.io"}, Resources: all, Verbs: all},
		{APIGroups: []string{"apiextensions.k8s.io"}, Resources: []string{"customresourcedefinitions", "customresourcedefinitions/status"}, Verbs: all},
		{APIGroups: []string{""}, Resources: []string{"serviceaccounts", "services"}, Verbs: all},
		{APIGroups: []string{"", "coordination.k8s.io"}, Resources: []string{"secrets", "configmaps", "leases"}, Verbs: crud},
		{APIGroups: []string{""}, Resources: []string{"events"}, Verbs: []string{"create", "update", "patch", "delete"}},
		{APIGroups: []string{"apps"}, Resources: []string{"deployments"}, Verbs: crud},
		{APIGroups: []string{"admissionregistration.k8s.io"}, Resources: []string{"validatingwebhookconfigurations", "mutatingwebhookconfigurations"}, Verbs: crud},
	}
}

func (s *Suite) grant(ctx context.Context, name string, rules ...rbacv1.PolicyRule) error {
	meta := metav1.ObjectMeta{Name: name}
	if _, err := s.typed.RbacV1().ClusterRoles().Create(ctx, &rbacv1.ClusterRole{ObjectMeta: meta, Rules: rules}, metav1.CreateOptions{}); err != nil {
		return err
	}
	_, err := s.typed.RbacV1().ClusterRoleBindings().Create(ctx, &rbacv1.ClusterRoleBinding{
		ObjectMeta: meta,
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: name},
		Subjects:   []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: coreUser}},
	}, metav1.CreateOptions{})
	return err
}

// RBACManagerRules are no more than Crossplane's charts grant the RBAC manager,
// as a YAML flow sequence.
const RBACManagerRules = `[
  {apiGroups: [""], resources: [events], verbs: [create, update, patch, delete]},
  {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]},
  {apiGroups: [apps], resources: [deployments], verbs: [get, list, watch]},
  {apiGroups: [apiextensions.crossplane.io], resources: [compositeresourcedefinitions], verbs: [get, list, watch]},
  {apiGroups: [pkg.crossplane.io], resources: [providerrevisions], verbs: [get, list, watch]},
  {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get, list, watch]},
  {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], verbs: [get, list, watch, create, update, patch, escalate, bind]},
  {apiGroups: [rbac.authorization.k8s.io], resources: [clusterrolebindings], verbs: ["*"]},
  {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, patch, delete]}]`

// Grant lets core do anything in an API group, as the RBAC manager would.
func (e *Env) Grant(group string) {
	e.T.Helper()
	e.Must(e.suite.grant(e.T.Context(), group, rbacv1.PolicyRule{APIGroups: []string{group}, Resources: []string{"*"}, Verbs: []string{"*"}}))
}
