package template

import (
	"testing"
)

func TestReadiness(t *testing.T) {
	const (
		ready     = "status: {conditions: [{type: Synced, status: 'False'}, {type: Ready, status: 'True'}]}"
		condition = "{type: MatchCondition, matchCondition: "
	)
	for _, tc := range []struct {
		checks, fields string
		want           bool
		err            string
	}{
		{fields: ready, want: true},
		{fields: "status: {conditions: [{type: Ready, status: 'False'}]}"},
		{fields: "status: {conditions: [1, {type: [Ready]}]}"},
		{},
		{checks: "{type: None}", want: true},
		{checks: "{type: NonEmpty, fieldPath: a}", fields: "a: ''", want: true},
		{checks: "{type: NonEmpty, fieldPath: a}", fields: ready},
		{checks: "{type: MatchString, fieldPath: a, matchString: up}", fields: "a: up", want: true},
		{checks: "{type: MatchString, fieldPath: a, matchString: up}", fields: "a: down"},
		{checks: "{type: MatchString, fieldPath: a, matchString: up}", fields: "a: [" + secret + "]", err: `template "db": readinessChecks[0]: a: not a string`},
		{checks: "{type: MatchInteger, fieldPath: a, matchInteger: 2}", fields: "a: 2", want: true},
		{checks: "{type: MatchInteger, fieldPath: a, matchInteger: 2}", fields: "a: 3"},
		{checks: "{type: MatchInteger, fieldPath: a, matchInteger: 2}", fields: "a: " + secret, err: "number"},
		{checks: "{type: MatchTrue, fieldPath: a}", fields: "a: true", want: true},
		{checks: "{type: MatchTrue, fieldPath: a}", fields: "a: 'true'", err: "not a bool"},
		{checks: "{type: MatchFalse, fieldPath: a}", fields: "a: false", want: true},
		{checks: "{type: MatchFalse, fieldPath: a}", fields: "a: true"},
		{checks: "{type: MatchFalse, fieldPath: a}"},
		{checks: "{type: MatchCondition}", fields: ready, want: true},
		{checks: condition + "{type: Synced}}", fields: ready},
		{checks: condition + "{type: Synced, status: 'False'}}", fields: ready, want: true},
		{checks: condition + "{type: Absent, status: Unknown}}", fields: ready, want: true},
		{checks: "{type: None}, {type: MatchTrue, fieldPath: a}", fields: "a: false"},
	} {
		t.Run(tc.checks+tc.fields, func(t *testing.T) {
			got, err := loadOne(t, "", "readinessChecks: ["+tc.checks+"]").Ready(object(t, tc.fields))
			failed(t, err, tc.err)
			equal(t, got, tc.want)
		})
	}
}

func TestDefaultReadiness(t *testing.T) {
	const standard = "{type: MatchCondition, matchCondition: {type: Ready, status: 'True'}}"
	for checks, want := range map[string]bool{
		"":                          true,
		standard:                    true,
		standard + ", {type: None}": false,
		"{type: None}":              false,
		"{type: MatchCondition, matchCondition: {type: Synced, status: 'True'}}": false,
	} {
		if got := loadOne(t, "", "readinessChecks: ["+checks+"]").DefaultReadiness(); got != want {
			t.Errorf("%s: got %t", checks, got)
		}
	}
}

func TestConnectionDetails(t *testing.T) {
	composed := object(t, "host: db, port: 5432, tags: {a: b}")
	data := map[string][]byte{"password": []byte(secret)}
	for details, tc := range map[string]struct {
		want        string
		readsSecret bool
		err         string
	}{
		"":                        {},
		"{name: a, value: fixed}": {want: "a: fixed"},
		"{name: a, value: fixed, fromConnectionSecretKey: password, fromFieldPath: host}": {want: "a: fixed"},
		"{name: a, fromConnectionSecretKey: password, fromFieldPath: host}":               {want: "a: " + secret, readsSecret: true},
		"{name: a, type: FromFieldPath, value: fixed, fromFieldPath: host}":               {want: "a: db"},
		"{fromConnectionSecretKey: password}, {fromConnectionSecretKey: absent}":          {want: "password: " + secret, readsSecret: true},
		"{name: a, fromFieldPath: port}, {name: b, fromFieldPath: tags}":                  {want: `a: '5432', b: '{"a":"b"}'`},
		"{name: a, fromFieldPath: absent}, {name: b, fromFieldPath: host.name}":           {},
		"{name: a, value: one}, {name: a, value: two}, {name: a, fromFieldPath: absent}":  {want: "a: two"},

		"{name: a, value: a}, {value: " + secret + "}": {err: `template "db": connectionDetails[1]: name is required for type FromValue`},
		"{fromFieldPath: absent}":                      {err: "name is required for type FromFieldPath"},
		"{name: a}":                                    {err: "fromConnectionSecretKey is required"},
		"{name: a, type: FromValue}":                   {err: "value is required"},
		"{name: a, type: FromFieldPath}":               {err: "fromFieldPath is required"},
		"{name: a, type: FromVault}":                   {err: `type "FromVault"`},
	} {
		t.Run(details, func(t *testing.T) {
			template := loadOne(t, "", "connectionDetails: ["+details+"]")
			got, err := template.ConnectionDetails(composed, data)
			if failed(t, err, tc.err) {
				return
			}
			texts := map[string]string{}
			for key, value := range got {
				texts[key] = string(value)
			}
			equal(t, texts, fromYAML[map[string]string](t, "{"+tc.want+"}"))
			equal(t, template.ReadsSecret(), tc.readsSecret)
		})
	}
}
