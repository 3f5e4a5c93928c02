"""Writers of a simulated walk in each app's export format, with that format's conventions."""

import json
import struct
import zipfile

import numpy as np
import pandas as pd
from scipy.spatial.transform import Rotation

from nir_nav import read_recording
from nir_nav.navigation.io.recording import ACCELERATION, ANGULAR_RATE, GRAVITY, ORIENTATION

IMU = ACCELERATION + ANGULAR_RATE
FIX_CHANNELS = ("lat", "lon", "gps_accuracy")
FIX_TIMES = np.arange(1.0, 11.0)
FIXES = np.column_stack([48 + FIX_TIMES * 1e-5, 11 - FIX_TIMES * 1e-5, 2 + FIX_TIMES])


def get_attitude(recording):
    return Rotation.from_quat(recording.dense(ORIENTATION), scalar_first=True)


def assert_imu_matches(loaded, expected, has_orientation=True):
    np.testing.assert_allclose(loaded.t - loaded.t[0], expected.t - expected.t[0], atol=1e-5)
    np.testing.assert_allclose(loaded.dense(IMU), expected.dense(IMU), atol=1e-4)
    assert loaded.has_channels(ORIENTATION) == has_orientation
    if has_orientation:
        assert (get_attitude(loaded) * get_attitude(expected).inv()).magnitude().max() < 1e-4


def assert_log_matches(path, expected, names, reading=None, atol=1e-6):
    loaded = read_recording(path, reading)
    np.testing.assert_allclose(loaded.t - loaded.t[0], expected.t, atol=1e-6)
    for name in names:
        np.testing.assert_allclose(
            loaded.channels[name], expected.channels[name], atol=atol, err_msg=name
        )
    return loaded


def assert_fixes_match(loaded):
    times, fixes = loaded.select_measured(FIX_CHANNELS)
    np.testing.assert_allclose(times - loaded.t[0], FIX_TIMES, atol=1e-5)
    np.testing.assert_allclose(fixes, FIXES, atol=1e-7, rtol=0)


def write_table(path, header, *columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame(np.column_stack(columns), columns=header)
    table.to_csv(path, index=False, header=header is not None, **options)
    return path


def zip_path(path, archive_path, prefix=""):
    with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED) as archive:
        root = path if path.is_dir() else path.parent
        for file in filter(lambda file: file.is_file(), [path, *path.rglob("*")]):
            name = file.relative_to(root)
            archive.write(file, f"{prefix}{name}")
            archive.writestr(f"__MACOSX/{prefix}{name.with_name('._' + name.name)}", b"\0\5\26\7")
    return archive_path


def create_phyphox_tables(walk, has_short_names=False):
    def create_header(quantity, unit):
        names = (axis.upper() if has_short_names else f"{quantity} {axis}" for axis in "xyz")
        return ["Time (s)", *(f"{name} ({unit})" for name in names)]

    location = [
        "Time (s)",
        "Latitude (°)",
        "Longitude (°)",
        "Horizontal Accuracy (m)",
        "Height (m)",
    ]
    return {
        "Accelerometer": (create_header("Acceleration", "m/s^2"), walk.t, walk.dense(ACCELERATION)),
        "Gyroscope": (create_header("Gyroscope", "rad/s"), walk.t, walk.dense(ANGULAR_RATE)),
        "Location": (location, FIX_TIMES, FIXES, FIX_TIMES * np.nan),
    }


def write_phyphox(directory, walk, has_short_names=False, **options):
    for name, (header, *columns) in create_phyphox_tables(walk, has_short_names).items():
        path = directory / f"{name}.csv"
        write_table(path, header, *columns, na_rep="NaN", float_format="%.12E", **options)
        first_line, rest = path.read_text().split("\n", 1)
        separator = options.get("sep", ",")
        path.write_text('"' + first_line.replace(separator, f'"{separator}"') + '"\n' + rest)
    return directory


def write_phyphox_xls(path, walk):
    """Write a BIFF8 record stream, which xlrd reads without its container."""

    def pack_record(code, body=b""):
        return struct.pack("<HH", code, len(body)) + body

    def pack_start(stream_type):
        return pack_record(0x809, struct.pack("<HHHHII", 0x600, stream_type, 1, 1997, 0, 0))

    sheets = {}
    for name, (header, *columns) in create_phyphox_tables(walk).items():
        records = [
            pack_record(0x204, struct.pack("<HHHHB", 0, index, 0, len(text), 0) + text.encode("l1"))
            for index, text in enumerate(header)
        ] + [
            pack_record(0x203, struct.pack("<HHHd", row + 1, index, 0, value))
            for (row, index), value in np.ndenumerate(np.column_stack(columns))
        ]
        sheets[name] = pack_start(0x10) + b"".join(records) + pack_record(0xA)
    content = pack_start(0x5)
    offset = len(content) + sum(12 + len(name) for name in sheets) + 4
    for name, sheet in sheets.items():
        content += pack_record(0x85, struct.pack("<IHBB", offset, 0, len(name), 0) + name.encode())
        offset += len(sheet)
    path.write_bytes(content + pack_record(0xA) + b"".join(sheets.values()))
    return path


def write_sensorlogger(directory, walk, platform="ios", standardisation="false"):
    sign = -1 if (platform, standardisation) == ("ios", "false") else 1
    force = walk.dense(ACCELERATION)
    gravity = get_attitude(walk).inv().apply([0, 0, GRAVITY])
    vectors = {
        "Accelerometer": sign * (force - gravity),
        "Gravity": sign * gravity,
        "Gyroscope": walk.dense(ANGULAR_RATE),
    } | ({"TotalAcceleration": force} if platform == "android" else {})
    t = np.append(-300_000, walk.t)  # the first row is cached, and has zeros
    for name, values in vectors.items():
        values = np.pad(values[:, ::-1], ((1, 0), (0, 0)))
        write_table(directory / f"{name}.csv", ["seconds_elapsed", *"zyx"], t, values)
    header = ["seconds_elapsed", *ORIENTATION[::-1]]
    write_table(directory / "Orientation.csv", header, walk.t, walk.dense(ORIENTATION[::-1]))
    write_table(
        directory / "Location.csv",
        ["seconds_elapsed", "latitude", "longitude", "horizontalAccuracy"],
        [-20, *FIX_TIMES, 11],
        np.vstack([[40, 10, 5], FIXES, [40, 10, -1]]),  # a stale fix, and an invalid one
    )
    (directory / "Magnetometer.csv").write_text("")
    (directory / "Metadata.csv").write_text(
        f"version,platform,standardisation\n3,{platform},{standardisation}"
    )
    return directory


def write_sensorlogger_json(path, walk):
    directory = write_sensorlogger(path.parent / ".tables", walk)
    rows = [
        {"sensor": file.stem, **row}
        for file in sorted(directory.iterdir())
        if file.stat().st_size
        for row in pd.read_csv(file, dtype=str).to_dict("records")
    ]
    path.write_text(json.dumps(rows, indent=0))
    return path


def write_gnsslogger(path, walk, prefix="Uncal", has_fix_clock=True):
    lines = ["# Version: v3.1.1.2", "# Raw,utcTimeMillis,TimeNanos", "Raw,1,2"]

    def add_rows(row_type, names, t, values):
        lines.insert(1, f"# {row_type},utcTimeMillis,elapsedRealtimeNanos,{','.join(names)}")
        lines.extend(
            f"{row_type},{1.7e12 + time * 1e3:.0f},{(500 + time) * 1e9:.0f},"
            + ",".join(map(str, row))
            for time, row in zip(t, values, strict=True)
        )

    for sensor, unit, bias_name, channels in (
        ("Accel", "Mps2", "Bias", ACCELERATION),
        ("Gyro", "RadPerSec", "Drift", ANGULAR_RATE),
    ):
        names = [f"{prefix}{sensor}{axis}{unit}" for axis in "XYZ"]
        values = walk.dense(channels)
        if prefix:
            names += [f"{bias_name}{axis}{unit}" for axis in "XYZ"]
            values = np.hstack([values + 0.25, 0 * values + 0.25])
        add_rows(prefix + sensor, names, walk.t, values)
    quaternions = np.vstack([[0, 0, 0, 1], get_attitude(walk).as_quat()])
    add_rows("GameRotationVector", "xyzw", np.append(-0.01, walk.t), quaternions)
    clock = "elapsedRealtimeNanos" if has_fix_clock else "UnixTimeMillis"
    lines.insert(1, f"# Fix,Provider,LatitudeDegrees,LongitudeDegrees,AccuracyMeters,{clock}")
    for time, (latitude, longitude, accuracy) in zip(FIX_TIMES, FIXES, strict=True):
        stamp = (500 + time) * 1e9 if has_fix_clock else 1.7e12 + time * 1e3
        lines.append(f"Fix,GPS,{latitude},{longitude},{accuracy},{stamp:.0f}")
        lines.append(f"Fix,FLP,{latitude + 1},{longitude},{accuracy},{stamp:.0f}")
    path.write_text("\n".join(lines) + f"\n{prefix}Gyro,17000")  # a truncated last row
    return path


def write_xsens(path, walk, groups=("Quat", "Acc", "Gyr")):
    attitude = get_attitude(walk)
    values = {
        "Quat": walk.dense(ORIENTATION),
        "Euler": attitude.as_euler("ZYX", degrees=True)[:, ::-1],
        "Acc": walk.dense(ACCELERATION),
        "FreeAcc": attitude.apply(walk.dense(ACCELERATION)) - [0, 0, GRAVITY],
        "Gyr": np.degrees(walk.dense(ANGULAR_RATE)),
    }
    header = [f"{group}_{axis}" for group in groups for axis in "WXYZ"[group != "Quat" :]]
    clock = (walk.t * 1e6 - 5e6).round() % 2**32  # wraps after 5 s
    write_table(path, ["SampleTimeFine", *header], clock, *(values[group] for group in groups))
    path.write_text("sep=,\nDeviceTag:,Pelvis\n\n" + path.read_text())
    return path


def write_xio(path, walk):
    header = [f"Gyroscope {axis} (deg/s)" for axis in "XYZ"]
    header += [f"Accelerometer {axis} (g)" for axis in "XYZ"]
    rate = np.degrees(walk.dense(ANGULAR_RATE))
    return write_table(
        path, ["Time (s)", *header], walk.t, rate, walk.dense(ACCELERATION) / GRAVITY
    )


def write_oxiod(directory, walk):
    attitude = get_attitude(walk)
    gravity = attitude.inv().apply([0, 0, -1])
    yaw, pitch, roll = attitude.as_euler("ZXY").T
    user_acceleration = -walk.dense(ACCELERATION) / GRAVITY - gravity
    t = 1_500_000_000 + walk.t
    motion = (walk.dense(ANGULAR_RATE), gravity, user_acceleration, gravity * 40)
    write_table(directory / "imu1.csv", None, t, roll, pitch, yaw, *motion)
    pose = (walk.dense(("x", "y")), 0 * t, attitude.as_quat())
    write_table(directory / "vi1.csv", None, t * 1e9, 0 * t, *pose, float_format="%.8f")
    return directory


def convert_to_ned_frd(walk):
    """Return the force, the rate and the attitude of a forward, right, down body in NED."""
    body = Rotation.from_euler("x", np.pi)
    world = Rotation.from_matrix([[0, 1, 0], [1, 0, 0], [0, 0, -1]])
    force, rate = (body.apply(walk.dense(names)) for names in (ACCELERATION, ANGULAR_RATE))
    return force, rate, world * get_attitude(walk) * body


def write_ulog(path, walk, has_integer_degrees=False):
    def pack_message(code, body):
        return struct.pack("<HB", len(body), ord(code)) + body

    force, rate, attitude = convert_to_ned_frd(walk)
    fixes = np.vstack([np.column_stack([FIXES, 0 * FIX_TIMES + 3]), [40, 10, 5, 1]])
    position = "double latitude_deg;double longitude_deg"
    if has_integer_degrees:
        position = "int32_t lat;int32_t lon"
        fixes[:, :2] = (fixes[:, :2] * 1e7).round()
    topics = {
        "sensor_combined": (
            "float[3] gyro_rad;float[3] accelerometer_m_s2",
            "ffffff",
            walk.t,
            np.hstack([rate, force]),
        ),
        "vehicle_attitude": ("float[4] q", "ffff", walk.t, attitude.as_quat(scalar_first=True)),
        "vehicle_gps_position": (
            f"{position};float eph;uint8_t fix_type",
            "iifB" if has_integer_degrees else "ddfB",
            [*FIX_TIMES, 11],
            fixes,
        ),
    }
    messages = [b"ULog\x01\x12\x35\x01" + bytes(8)]
    for name, (fields, *_) in topics.items():
        messages.append(pack_message("F", f"{name}:uint64_t timestamp;{fields};".encode()))
    for index, (name, (_, codes, t, rows)) in enumerate(topics.items()):
        messages.append(pack_message("A", struct.pack("<BH", 0, index) + name.encode()))
        for time, row in zip(t, rows, strict=True):
            cells = (
                int(cell) if code in "iB" else cell for code, cell in zip(codes, row, strict=True)
            )
            body = struct.pack(f"<HQ{codes}", index, round((20 + time) * 1e6), *cells)
            messages.append(pack_message("D", body))
    path.write_bytes(b"".join(messages))
    return path
