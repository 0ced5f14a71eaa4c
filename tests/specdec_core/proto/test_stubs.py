"""The stubs that ship are those of protos/. Descriptors are compared, so the generator's version does not matter."""

import importlib
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2
from grpc_tools import protoc

import specdec_core.proto

PROTOS = Path(__file__).parents[3] / "protos"
NAMES = sorted(path.stem for path in PROTOS.glob("*.proto"))
ADVICE = "run python scripts/generate_stubs.py"


def compiled(name, folder):
    out = folder / "descriptors"
    arguments = [f"-Ispecdec_core/proto={PROTOS}", f"-o{out}", f"specdec_core/proto/{name}.proto"]
    assert protoc.main(["protoc", *arguments]) == 0
    (file,) = descriptor_pb2.FileDescriptorSet.FromString(out.read_bytes()).file
    drop_json_names(file.message_type)
    return file


def drop_json_names(messages):
    """protoc derives them for a descriptor set, and leaves them out of a stub."""
    for message in messages:
        drop_json_names(message.nested_type)
        for field in message.field:
            field.ClearField("json_name")


@pytest.mark.parametrize("name", NAMES)
def test_stub_equals_its_proto(name, tmp_path):
    expected = compiled(name, tmp_path)
    messages = importlib.import_module(f"specdec_core.proto.{name}_pb2")
    assert descriptor_pb2.FileDescriptorProto.FromString(messages.DESCRIPTOR.serialized_pb) == expected, ADVICE
    services = importlib.import_module(f"specdec_core.proto.{name}_pb2_grpc")
    for service in expected.service:
        servicer = getattr(services, f"{service.name}Servicer")
        methods = {method for method in vars(servicer) if not method.startswith("_")}
        assert methods == {method.name for method in service.method}, ADVICE


def test_no_stub_outlives_its_proto():
    stubs = Path(specdec_core.proto.__file__).parent.glob("*_pb2.py")
    assert sorted(stub.name.removesuffix("_pb2.py") for stub in stubs) == NAMES != []


def test_the_package_holds_the_public_proto():
    shipped = Path(specdec_core.proto.__file__).with_name("inference.proto")
    assert shipped.read_bytes() == (PROTOS / "inference.proto").read_bytes(), ADVICE
