"""Writes the dashboards in grafana/ with Grafana's SDK. Run it after a change here: a test compares the two."""

from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as models

FOLDER = Path(__file__).parent / "grafana"
SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")
DAEMONS = 'instance=~"$instance"'
JOBS = f'{DAEMONS}, job_id=~"$job_id"'
RANK = "{{job_id}} on {{device}}"


def queries(expressions: dict[str, str]) -> list[prometheus.Dataquery]:
    return [
        prometheus.Dataquery().ref_id(chr(ord("A") + index)).legend_format(legend).expr(expression)
        for index, (legend, expression) in enumerate(expressions.items())
    ]


def graph(title: str, unit: str, about: str, expressions: dict[str, str], span: int = 12) -> timeseries.Panel:
    """`expressions` maps each series' legend to its query."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(kinds.LegendDisplayMode.LIST)
    panel = timeseries.Panel().title(title).description(about).datasource(SOURCE).unit(unit).span(span).height(8)
    panel.legend(legend.placement(kinds.LegendPlacement.BOTTOM).calcs(["lastNotNull"]))
    panel.tooltip(common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI).sort(kinds.SortOrder.DESCENDING))
    for query in queries(expressions):
        panel.with_target(query)
    return panel


def level(title: str, unit: str, about: str, expressions: dict[str, str], span: int = 12) -> timeseries.Panel:
    """A graph of amounts that hold until they change, from zero."""
    panel = graph(title, unit, about, expressions, span)
    return panel.min(0).line_interpolation(kinds.LineInterpolation.STEP_AFTER)


def figure(title: str, expression: str) -> stat.Panel:
    panel = stat.Panel().title(title).datasource(SOURCE).decimals(0).span(4).height(3)
    panel.color_mode(kinds.BigValueColorMode.NONE).reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    return panel.with_target(queries({title: expression})[0])


def dashed(panel: timeseries.Panel, pattern: str) -> timeseries.Panel:
    style = models.DynamicConfigValue(id_val="custom.lineStyle", value={"fill": "dash", "dash": [8, 6]})
    return panel.override_by_regexp(pattern, [style])


def choice(label: str, title: str, series: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(label).label(title).datasource(SOURCE).query(f"label_values({series}, {label})")
    variable.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED).multi(True).include_all(True).all_value(".*")
    return variable.current(models.VariableOption(selected=True, text="All", value="$__all"))


def board(name: str, title: str, panels: list[timeseries.Panel | stat.Panel]) -> dashboard.Dashboard:
    resizes = dashboard.AnnotationQuery().name("Resizes").datasource(SOURCE).enable(True).icon_color("orange")
    resizes.expr(f"changes(traind_phase{{{JOBS}}}[$__rate_interval]) > 0")
    links = dashboard.DashboardLink("traind").type(models.DashboardLinkType.DASHBOARDS).tags(["traind"]).keep_time(True)
    result = dashboard.Dashboard(title).uid(f"traind-{name}").tags(["traind"]).timezone("browser")
    result.time("now-1h", "now").refresh("10s").tooltip(models.DashboardCursorSync.CROSSHAIR)
    result.annotation(resizes).link(links.include_vars(True))
    result.with_variable(dashboard.DatasourceVariable("datasource").label("Prometheus").type("prometheus"))
    result.with_variable(choice("instance", "Daemon", "traind_build_info"))
    result.with_variable(choice("job_id", "Job", f"traind_step{{{DAEMONS}}}"))
    for number, panel in enumerate(panels, 1):
        result.with_panel(panel.id(number))
    return result


def memory() -> dashboard.Dashboard:
    def of_jobs(name: str) -> str:
        return f"traind_memory_{name}_bytes{{{JOBS}}}"

    names = ("allocated", "max_allocated", "cached", "max_cached", "planned")
    amounts = {f"{name.replace('_', ' ')}, {RANK}": of_jobs(name) for name in names}
    devices = {
        f"{name} of {{{{device}}}}": f"traind_device_{name}_bytes{{{DAEMONS}}}" for name in ("reserved", "capacity")
    }
    panels = [
        dashed(
            level(
                "Jobs' memory",
                "bytes",
                "Allocated is held by live tensors. Cached is taken from the device, allocated included. "
                "Planned is what the daemon reserves.",
                amounts,
                span=24,
            ).height(11),
            "/^(max|planned) ?.*/",
        ),
        dashed(
            level("Devices", "bytes", "What running jobs' plans hold, of what may be handed out.", devices),
            "/^capacity.*/",
        ),
        level(
            "Share of the plan that is cached",
            "percentunit",
            "The rest of a plan is for the runtime, and on a CPU for the data. A smaller phase takes less.",
            {RANK: f"{of_jobs('cached')} / {of_jobs('planned')}"},
        ),
        level(
            "Workers' host memory",
            "bytes",
            "The resident set. On a CPU, the plan covers it.",
            {RANK: f"traind_worker_resident_bytes{{{JOBS}}}"},
        ),
        level(
            "Cache releases",
            "none",
            "Times that memory was handed back because the size or the batch changed.",
            {RANK: f"traind_memory_cache_releases_total{{{JOBS}}}"},
        ).decimals(0),
    ]
    return board("memory", "traind: memory", [*panels])


def training() -> dashboard.Dashboard:
    def each(name: str, legend: str = "") -> dict[str, str]:
        return {f"{{{{job_id}}}} {legend}".strip(): f"traind_{name}{{{JOBS}}}"}

    def rate(name: str, selector: str) -> str:
        return f"rate(traind_{name}{{{selector}}}[$__rate_interval])"

    def increase(name: str) -> str:
        return f"sum(increase(traind_{name}_total{{{DAEMONS}}}[$__range]))"

    states = ("running", "queued", "paused", "failed")
    # A stream counts for as long as it is open, and the calls that start a worker for as long as it works.
    quick = f'{DAEMONS}, method=~"Get.*|List.*"'
    hits, misses = (f"sum by (kind) ({rate(f'cache_{name}_total', DAEMONS)})" for name in ("hits", "misses"))
    return board(
        "training",
        "traind: training and the queue",
        [
            *(figure(state.title(), f'sum(traind_jobs{{{DAEMONS}, state="{state}"}})') for state in states),
            figure("Worker crashes", increase("worker_crashes")),
            figure("Checkpoint failures", increase("checkpoint_failures")),
            graph(
                "Loss",
                "none",
                "Of the latest step, and of the latest validation.",
                each("loss", "training") | each("validation_loss", "validation"),
            ),
            graph(
                "Validation scores",
                "none",
                "Whichever scores the job's task has, of the latest validation.",
                each("validation_score", "{{score}}"),
            ).line_interpolation(kinds.LineInterpolation.STEP_AFTER),
            graph("Learning rate", "sci", "Of the latest step.", each("learning_rate"), span=8).min(0),
            graph("Samples per second", "none", "Of recent steps.", each("samples_per_second"), span=8).min(0),
            graph(
                "Time spent waiting for data",
                "percentunit",
                "Above a few percent, the disk or the decoders hold training back.",
                {"{{job_id}}": rate("data_wait_seconds_total", JOBS)},
                span=8,
            ).min(0),
            graph(
                "Progress",
                "percentunit",
                "Steps done, of all.",
                {"{{job_id}}": f"traind_step{{{JOBS}}} / traind_planned_steps{{{JOBS}}}"},
                span=8,
            ).min(0),
            graph("Time left", "s", "The job's own estimate.", each("eta_seconds"), span=8).min(0),
            graph("Checkpoint age", "s", "What a crash would lose.", each("checkpoint_age_seconds"), span=8).min(0),
            level(
                "The queue",
                "none",
                "Jobs that have not ended.",
                {"{{state}}": f'sum by (state) (traind_jobs{{{DAEMONS}, state=~"running|queued|paused"}})'},
                span=8,
            ).decimals(0),
            graph(
                "Calls",
                "reqps",
                "By how they ended.",
                {"{{code}}": f"sum by (code) ({rate('rpc_requests_total', DAEMONS)})"},
                span=8,
            ).min(0),
            graph(
                "Latency of reads, 95th percentile",
                "s",
                "Of the calls that get or list.",
                {"p95": f"histogram_quantile(0.95, sum by (le) ({rate('rpc_duration_seconds_bucket', quick)}))"},
                span=8,
            ).min(0),
            dashed(
                level(
                    "Size of the cache",
                    "bytes",
                    "The disk space of each kind of entry, and --cache-limit.",
                    {
                        "{{kind}}": f"sum by (kind) (traind_cache_bytes{{{DAEMONS}}})",
                        "all": f"sum(traind_cache_bytes{{{DAEMONS}}})",
                        "limit": f"sum(traind_cache_limit_bytes{{{DAEMONS}}})",
                    },
                    span=8,
                ),
                "/^limit$/",
            ),
            graph(
                "Hit rate of the cache",
                "percentunit",
                "The share of reads that needed no fetching, decoding or preprocessing. A gap means no reads.",
                {"{{kind}}": f"{hits} / ({hits} + {misses} > 0)"},
                span=8,
            ).min(0),
            graph(
                "Fetched from buckets",
                "Bps",
                "What the cache did not have.",
                {"fetched": f"sum({rate('fetched_bytes_total', DAEMONS)})"},
                span=8,
            ).min(0),
        ],
    )


def files() -> dict[Path, str]:
    encoder = JSONEncoder(sort_keys=True, indent=2)
    return {FOLDER / f"{make.__name__}.json": encoder.encode(make().build()) + "\n" for make in (memory, training)}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
