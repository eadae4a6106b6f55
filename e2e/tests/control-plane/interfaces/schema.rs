//! CRDs and charts' values as facts. Descriptions are left out.

use serde_json::{Value, json};

use super::facts::Facts;

pub(super) fn of_crds(crds: &[Value]) -> Facts {
    let mut facts = Facts::default();
    for spec in crds.iter().map(|crd| &crd["spec"]) {
        let kind = text(&spec["names"]["kind"]);
        ["group", "scope"].into_iter().for_each(|key| facts.add(&kind, key, text(&spec[key])));
        for (key, names) in members(&spec["names"]) {
            each(names).for_each(|name| facts.add(&kind, key, text(name)));
        }
        for version in each(&spec["versions"]) {
            let subject = format!("{kind}/{}", text(&version["name"]));
            ["served", "storage"].into_iter().for_each(|key| facts.add(&subject, key, &version[key]));
            members(&version["subresources"]).for_each(|(name, _)| facts.add(&subject, "subresource", name));
            for column in each(&version["additionalPrinterColumns"]) {
                facts.add(&subject, "column", text(&column["name"]));
            }
            for field in each(&version["selectableFields"]) {
                facts.add(&subject, "selectable", text(&field["jsonPath"]));
            }
            let schema = &version["schema"]["openAPIV3Schema"];
            add_schema(&mut facts, &subject, schema, schema);
        }
    }
    facts
}

pub(super) fn of_values(schema: &Value, defaults: &Value) -> Facts {
    let mut facts = Facts::default();
    add_schema(&mut facts, "values", schema, schema);
    add_defaults(&mut facts, "values", defaults);
    facts
}

fn add_schema(facts: &mut Facts, path: &str, schema: &Value, root: &Value) {
    // Even a field that allows anything must leave a line.
    if schema["type"].is_null() && schema["$ref"].is_null() {
        facts.add(path, "type", "any");
    }
    for (keyword, value) in members(schema) {
        match keyword.as_str() {
            "description" | "title" | "$schema" | "$comment" | "definitions" => {}
            "$ref" => add_schema(facts, path, root.pointer(&text(value)[1..]).unwrap(), root),
            "properties" => {
                members(value).for_each(|(name, it)| add_schema(facts, &format!("{path}.{name}"), it, root));
            }
            "items" => add_schema(facts, &format!("{path}[]"), value, root),
            "additionalProperties" if *value == false => facts.add(path, "closed", true),
            "additionalProperties" => add_schema(facts, &format!("{path}.*"), value, root),
            "type" | "required" => each(value).for_each(|it| facts.add(path, keyword, text(it))),
            "enum" => value.as_array().into_iter().flatten().for_each(|it| facts.add(path, keyword, it)),
            "x-kubernetes-validations" => each(value).for_each(|it| facts.add(path, "rule", &it["rule"])),
            _ => facts.add(path, keyword, sorted(value)),
        }
    }
}

fn add_defaults(facts: &mut Facts, path: &str, value: &Value) {
    if value.is_object() {
        members(value).for_each(|(name, it)| add_defaults(facts, &format!("{path}.{name}"), it));
    } else {
        facts.add(path, "default", sorted(value));
    }
}

fn members(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// A list's items, or a lone value.
fn each(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().filter(|it| !it.is_null())
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn sorted(value: &Value) -> Value {
    let mut value = value.clone();
    value.sort_all_objects();
    value
}

#[test]
fn a_schema_is_read_through_its_references_and_lists() {
    let schema = json!({
        "type": "object",
        "additionalProperties": false,
        "required": ["names"],
        "properties": {
            "names": { "type": "array", "description": "Any", "items": { "$ref": "#/definitions/name" } },
            "level": { "enum": ["info"] },
        },
        "definitions": { "name": { "type": "string", "maxLength": 63 } },
    });
    let want = r#"values closed true
values required names
values type object
values.level enum "info"
values.level type any
values.names default ["a"]
values.names type array
values.names[] maxLength 63
values.names[] type string
"#;
    assert_eq!(of_values(&schema, &json!({ "names": ["a"] })).to_string(), want);
}
