"""Environment variables for a Ray on one machine. Ray reads them when it is first imported."""

import os
import secrets

from deployments.service.serve_patches import CLUSTER_ENV

NO_OUTBOUND = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else a node finds its own address by way of a public DNS server
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # a head can report that reports are off
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # else under `uv run` every worker installs the project again
}

# Ray's timers suit a large cluster. Here they would take a share of the cores that run the models.
LOW_IDLE_CPU = {
    "RAY_enable_metrics_collection": "0",  # Ray's own; the service's are at /metrics
    "RAY_task_events_report_interval_ms": "0",  # only the dashboard reads them
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_enable_worker_prestart": "0",  # every process here has its own environment, so spare ones go unused
    "RAY_prestart_worker_first_driver": "0",
}

# With one node there is no other to watch or to balance, and no object is ever large enough to spill.
ONE_NODE = {
    "RAY_health_check_period_ms": "3600000",  # the raylet ends with this process, and must outlast a busy spell
    "RAY_worker_register_timeout_seconds": "3600",  # on a busy machine, starting Python can take minutes
    "RAY_agent_register_timeout_ms": "3600000",
    "RAY_memory_monitor_refresh_ms": "0",  # it could only kill the target, as the kernel would
    # Each of these threads wakes four times a second, and there would be one for every few cores.
    "RAY_num_server_call_thread": "1",
    "RAY_core_worker_num_server_call_thread": "1",
    "RAY_gcs_server_rpc_server_thread_num": "1",
    "RAY_gcs_server_rpc_client_thread_num": "1",
    "RAY_object_manager_rpc_threads_num": "1",
    # Timers for statistics, the autoscaler, other nodes and the object store.
    "RAY_event_stats": "0",
    "RAY_debug_dump_period_milliseconds": "0",
    "RAY_core_worker_internal_heartbeat_ms": "10000",
    "RAY_grpc_client_check_connection_status_interval_milliseconds": "10000",
    "RAY_metrics_report_interval_ms": "3600000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "60000",
    "RAY_ray_syncer_message_refresh_interval_ms": "60000",
    "RAY_raylet_liveness_self_check_interval_ms": "60000",
    "RAY_raylet_check_gc_period_milliseconds": "10000",
    "RAY_local_fs_monitor_interval_ms": "60000",
    "RAY_object_manager_timer_freq_ms": "10000",
    "RAY_free_objects_period_milliseconds": "10000",
    "RAY_kill_idle_workers_interval_ms": "10000",
    "RAY_report_worker_backlog_interval_ms": "60000",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "0",
    "RAY_io_context_monitor_probe_interval_ms": "60000",
}


def prepare(*, starts_ray: bool) -> None:
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # it answers SIGTERM with a native stack trace
    if starts_ray:
        keep_ray_local()
        for name, value in (LOW_IDLE_CPU | ONE_NODE | CLUSTER_ENV).items():
            os.environ.setdefault(name, value)


def keep_ray_local() -> None:
    """Make a Ray that is started from here contact no other machine, and answer only to this process's children."""
    os.environ.update(NO_OUTBOUND)
    os.environ["RAY_AUTH_MODE"] = "token"  # whoever reaches Ray's ports without it can run code
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    os.environ.pop("RAY_ADDRESS", None)
