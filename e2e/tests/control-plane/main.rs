//! Tests against a real control plane. They form one binary so that they can share clusters.

mod harness;
