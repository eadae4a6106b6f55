use serde_json::{Value, json};

use super::*;

fn policy(spec: &Value) -> Result<Policy, String> {
    Policy::new(serde_json::from_value::<Option<kubeca::Policy>>(spec.clone()).unwrap().as_ref())
}

/// The violation, if any, when Certificate `shop/web.v1` asks for `names`.
fn check(spec: &Value, common_name: Option<&str>, names: &[&str]) -> Option<String> {
    let who = Requester {
        object: &Key::new("shop", "web.v1"),
        account: None,
        namespace_labels: &BTreeMap::from([("tier".to_owned(), "prod".to_owned())]),
        cluster_domain: "cluster.local",
        trust_domains: &["other.example".to_owned(), "td".to_owned()],
    };
    let names = names.iter().map(|name| Name::parse(name).unwrap()).collect();
    policy(spec).unwrap().check(&who, common_name, &names).err().map(|violation| violation.to_string())
}

#[test]
fn each_name_needs_one_matching_rule() {
    let dns = |rule: &str| json!({ "allowedDNSNames": ["^never$", rule] });
    let ranges = |list: &[&str]| json!({ "allowIPAddresses": true, "allowedIPRanges": list });
    for (spec, name, allowed) in [
        (json!(null), "10.0.0.1", true),
        (json!({}), "10.0.0.1", false),
        (json!({ "allowIPAddresses": true }), "10.0.0.1", true),
        (json!({ "allowedIPRanges": ["10.0.0.0/8"] }), "10.0.0.1", false),
        (ranges(&[]), "10.0.0.1", false),
        (ranges(&["fd00::/64", "10.1.0.0/16"]), "10.1.255.255", true),
        (ranges(&["fd00::/64", "10.1.0.0/16"]), "10.2.0.0", false),
        (ranges(&["fd00::/64", "10.1.0.0/16"]), "FD00:0::7", true),
        (ranges(&["10.1.0.0/16"]), "::ffff:10.1.0.7", true),
        (ranges(&["::/0"]), "::ffff:10.1.0.7", false),
        (json!({}), "anything.example", true),
        (json!({}), "ops@example.org", true),
        (json!({ "allowedDNSNames": [] }), "anything.example", false),
        (json!({ "allowedEmailAddresses": [] }), "ops@example.org", false),
        (json!({ "allowedEmailAddresses": ["^${NAMESPACE}@"] }), "shop@example.org", true),
        (json!({ "allowedURIs": [] }), "spiffe://td/ns/shop/sa/web", false),
        (dns("shop"), "web.shop.evil.example", true),
        (dns("^SHOP$"), "SHOP", false),
        (dns(r"^\w+\.${NAMESPACE}\.svc\.${CLUSTER_DOMAIN}$"), "web.shop.svc.cluster.local", true),
        (dns(r"^\w+\.${NAMESPACE}\.svc\.${CLUSTER_DOMAIN}$"), "web.bank.svc.cluster.local", false),
        (dns(r"^\w+\.${NAMESPACE}\.svc\.${CLUSTER_DOMAIN}$"), "web.shop.svc.cluster-local", false),
        (dns("^${NAME}$"), "web.v1", true),
        (dns("^${NAME}$"), "web-v1", false),
        (json!({ "allowedURIs": ["/sa/${SERVICE_ACCOUNT}"] }), "spiffe://td/ns/shop/sa/web", false),
        (json!({ "allowedURIs": ["/sa/(web|${SERVICE_ACCOUNT})$"] }), "spiffe://td/ns/shop/sa/web", true),
    ] {
        let violation = check(&spec, None, &[name]);
        assert_eq!(violation.is_none(), allowed, "{spec} {name}");
        assert!(violation.is_none_or(|text| text.starts_with("NameNotAllowed: ")));
    }
}

#[test]
fn a_subject_needs_a_rule_even_without_a_policy() {
    let who = Requester {
        object: &Key::new("shop", "web"),
        account: None,
        namespace_labels: &BTreeMap::new(),
        cluster_domain: "cluster.local",
        trust_domains: &[],
    };
    let own = json!({ "allowedSubjects": ["^C=DE$", "^O=${NAMESPACE}$"] });
    for (spec, part, allowed) in [
        (&json!(null), "O=shop", false),
        (&json!({}), "O=shop", false),
        (&json!({ "allowedSubjects": [] }), "O=shop", false),
        (&own, "O=shop", true),
        (&own, "OU=shop", false),
        (&own, "O=shop\nO=system:masters", false),
    ] {
        let violation = policy(spec).unwrap().admit(&who).unwrap().check_subject(part).err();
        assert_eq!(violation.is_none(), allowed, "{spec} {part}");
        assert!(violation.is_none_or(|it| it.to_string().contains("policy.allowedSubjects")));
    }
}

#[test]
fn violations_come_in_a_fixed_order() {
    let mut spec = json!({
        "namespaceSelector": { "matchLabels": { "tier": "dev" } },
        "allowedDNSNames": [], "allowedURIs": [], "allowedEmailAddresses": [],
    });
    let names = ["::1", "a@b.example", "urn://x", "c.example"];
    assert!(check(&spec, Some("cn"), &names).unwrap().starts_with("NamespaceNotAllowed: "));
    spec["namespaceSelector"] =
        json!({ "matchExpressions": [{ "key": "tier", "operator": "In", "values": ["prod"] }] });
    assert!(check(&spec, Some("cn"), &names).unwrap().contains("common name \"cn\""));
    for (count, field) in
        [(4, "allowedDNSNames"), (3, "allowedURIs"), (2, "allowedEmailAddresses"), (1, "allowIPAddresses")]
    {
        assert!(check(&spec, None, &names[..count]).unwrap().contains(field), "{field}");
    }
}

#[test]
fn without_uri_rules_a_spiffe_id_stays_in_its_namespace() {
    for (uri, allowed) in [
        ("spiffe://td/ns/shop/sa/web", true),
        ("spiffe://unknown/ns/bank/sa/web", true),
        ("https://td/ns/bank", true),
        ("spiffe://td/ns/bank/sa/web", false),
        ("spiffe://other.example/ns/bank/sa/web", false),
        ("spiffe://td/ns/shop-2/sa/web", false),
        ("spiffe://td/ns/shop", false),
        ("spiffe://td", false),
        ("SPIFFE://TD/ns/bank/sa/web", false),
        ("spiffe://x@td:1/ns/bank/sa/web", false),
        ("spiffe://td/ns/shop/../bank/sa/web", false),
        ("spiffe://td/ns/shop/%2e%2e/bank/sa/web", false),
    ] {
        for spec in [json!(null), json!({})] {
            assert_eq!(check(&spec, None, &[uri]).is_none(), allowed, "{uri}");
        }
    }
    assert_eq!(
        check(&json!({ "allowedURIs": ["^spiffe://td/"] }), None, &["spiffe://td/ns/bank/sa/web"]),
        None
    );
}

#[test]
fn a_wrong_policy_names_its_field() {
    let selector = |expression: Value| json!({ "namespaceSelector": { "matchExpressions": [expression] } });
    for (spec, message) in [
        (json!({ "allowedDNSNames": ["ok", "*.example"] }), "allowedDNSNames[1] is not a valid RE2"),
        (json!({ "allowedURIs": ["${NAMESPCE}"] }), "${NAMESPCE} is not"),
        (json!({ "allowedEmailAddresses": vec!["a"; 257] }), "at most 256"),
        (json!({ "allowedSubjects": ["("] }), "allowedSubjects[0] is not a valid RE2"),
        (
            json!({ "allowedIPRanges": ["::/0", "10.0.0.1"] }),
            "allowedIPRanges[1]: \"10.0.0.1\" is not a CIDR",
        ),
        (json!({ "allowedIPRanges": ["10.0.0.0/33"] }), "is not a CIDR"),
        (json!({ "allowedIPRanges": ["::ffff:10.0.0.0/104"] }), "must be written as IPv4"),
        (json!({ "maxDuration": "90d" }), "maxDuration: \"90d\" is not a duration"),
        (json!({ "maxDuration": "59s" }), "at least 1m"),
        (selector(json!({ "key": "a", "operator": "NotIn", "values": [] })), "NotIn needs values"),
        (selector(json!({ "key": "a", "operator": "Exists", "values": ["b"] })), "takes no values"),
        (selector(json!({ "key": "a", "operator": "Equals" })), "\"Equals\" is not"),
        (selector(json!({ "key": "a b", "operator": "DoesNotExist" })), "not a label key"),
    ] {
        let error = policy(&spec).unwrap_err();
        assert!(error.starts_with("spec.policy.") && error.contains(message), "{error}");
    }
}
